//! Passwords. They have no `Display`, and text that comes back from a server is cleared of them.

use std::fmt;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use secrecy::{ExposeSecret, SecretString};

pub const HIDDEN: &str = "[HIDDEN]";

static KNOWN: Mutex<Vec<SecretString>> = Mutex::new(Vec::new());

#[derive(Clone, Default)]
pub struct Password {
    text: SecretString,
    /// Where a new one comes from, for one that may expire, such as a cloud's token.
    fetch: Option<Arc<dyn Fn() -> Result<String> + Send + Sync>>,
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}

impl Password {
    pub fn new(text: String) -> Self {
        if !text.is_empty() {
            KNOWN.lock().unwrap().push(text.clone().into());
        }
        Self { text: text.into(), fetch: None }
    }

    pub fn renewable(fetch: impl Fn() -> Result<String> + Send + Sync + 'static) -> Result<Self> {
        Self { fetch: Some(Arc::new(fetch)), ..Self::default() }.renewed()
    }

    /// A new one from the same place, or else this one.
    pub fn renewed(&self) -> Result<Self> {
        let Some(fetch) = &self.fetch else { return Ok(self.clone()) };
        Ok(Self { fetch: self.fetch.clone(), ..Self::new(fetch()?) })
    }

    pub fn expose(&self) -> &str {
        self.text.expose_secret()
    }
}

/// A short password can be part of any word or number, and is hidden only where it stands alone.
pub fn scrub(text: &str) -> String {
    KNOWN.lock().unwrap().iter().fold(text.to_owned(), |text, secret| hide(&text, secret.expose_secret()))
}

fn hide(text: &str, secret: &str) -> String {
    const UNMISTAKABLE: usize = 12;
    let joins = |c: char| secret.len() < UNMISTAKABLE && (c.is_alphanumeric() || matches!(c, '-' | '_'));
    let (mut shown, mut from) = (String::new(), 0);
    for (start, _) in text.match_indices(secret) {
        let end = start + secret.len();
        if !text[..start].ends_with(joins) && !text[end..].starts_with(joins) {
            shown.extend([&text[from..start], HIDDEN]);
            from = end;
        }
    }
    shown + &text[from..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_hidden_without_spoiling_other_words() {
        assert_eq!(hide("'ferry') in clickferry-refused", "ferry"), "'[HIDDEN]') in clickferry-refused");
        assert_eq!(hide("xlong-enough-to-tellx", "long-enough-to-tell"), "x[HIDDEN]x");
    }
}
