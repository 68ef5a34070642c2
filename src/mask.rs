//! The masks of the config, and the key of `mask = "hash"`. The key never leaves this process.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::{Arc, OnceLock};

use ring::{hmac, pbkdf2};
use serde::Deserialize;

use crate::secret::Password;

pub const KEY_VARIABLE: &str = "CLICKFERRY_MASK_KEY";
/// The length of a hash, in hex digits.
pub const HASH_LENGTH: u64 = 64;
/// Starts a [`MaskKey::fingerprint`].
pub const KEY_PREFIX: &str = "key-1:";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mask {
    Hash,
    Null,
}

#[derive(Clone)]
pub struct MaskKey {
    text: Password,
    hmac: hmac::Key,
    fingerprint: Arc<OnceLock<String>>,
}

impl fmt::Debug for MaskKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl MaskKey {
    /// White space around a key, such as a file's last line break, is no part of it. `None` if nothing is left.
    pub fn new(text: &str) -> Option<Self> {
        let text = Some(text.trim()).filter(|text| !text.is_empty())?;
        Some(Self {
            text: Password::new(text.into()),
            hmac: hmac::Key::new(hmac::HMAC_SHA256, text.as_bytes()),
            fingerprint: Arc::default(),
        })
    }

    pub fn is_short(&self) -> bool {
        self.text.expose().len() < 16
    }

    pub fn hash(&self, value: &[u8]) -> String {
        hex::encode(hmac::sign(&self.hmac, value))
    }

    /// Tells keys apart in the ledger. It is slow on purpose, so that it is no cheap test of a guess.
    pub fn fingerprint(&self) -> &str {
        const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
        self.fingerprint.get_or_init(|| {
            let (key, mut derived) = (self.text.expose().as_bytes(), [0; 4]);
            pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, b"clickferry mask key", key, &mut derived);
            format!("{KEY_PREFIX}{}", hex::encode(derived))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Both are in users' tables, and must never change. The hash is case 2 of RFC 4231.
    #[test]
    fn a_key_gives_the_same_hashes_and_fingerprint_in_every_release() {
        let key = MaskKey::new("Jefe\r\n").unwrap();
        assert_eq!(
            key.hash(b"what do ya want for nothing?"),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
        );
        assert_eq!(key.fingerprint(), "key-1:f24491c0");
    }
}
