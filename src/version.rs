//! Servers' version texts, such as `26.7.2.1` and `10.11.14-MariaDB`.

pub fn at_least(version: &str, least: &[u32]) -> bool {
    version.split(['.', '-']).map(|part| part.parse().unwrap_or(0)).ge(least.iter().copied())
}
