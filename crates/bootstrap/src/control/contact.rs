//! How to reach a process's control connections, in a form that only a communicator's ranks can use.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use crate::os::process::random;
use crate::tcp::{Address, Secret};
use crate::{Result, UniqueId, first_bytes};

/// It is part of a rank's record, which travels in clear unless the job has a key.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub address: Address,
    nonce: [u8; NONCE_LEN],
    /// The secret that admits a connection, encrypted under that of the id, and then the tag.
    sealed: [u8; 32],
}

impl Contact {
    pub fn new(address: Address, secret: Secret, id: &UniqueId) -> Result<Self> {
        let (nonce, mut sealed) = (random()?, secret.to_vec());
        sealing_key(id)
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed)
            .expect("a secret is short");
        Ok(Self { address, nonce, sealed: first_bytes(&sealed) })
    }

    /// It opens to the id that it was made for, and to those derived from that.
    pub fn secret(&self, id: &UniqueId) -> Option<Secret> {
        let (nonce, mut sealed) = (Nonce::assume_unique_for_key(self.nonce), self.sealed);
        sealing_key(id).open_in_place(nonce, Aad::empty(), &mut sealed).ok().map(|secret| first_bytes(secret))
    }
}

fn sealing_key(id: &UniqueId) -> LessSafeKey {
    let key = blake3::derive_key("unisono contact", &id.root_credentials().secret);
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key).expect("the key has the cipher's length"))
}
