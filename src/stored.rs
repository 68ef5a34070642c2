//! Reading what another release may have stored.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// For `deserialize_with`: a value that this release does not know reads as absent.
pub fn known<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(from: D) -> Result<T, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(from)?).unwrap_or_default())
}
