//! The spaces in which Bucketry keeps request ids, messages and the versions of shared rows.
//!
//! They are ordinary spaces, so they commit with a user's transaction and move with its bucket.
//! Each group is created when it is first needed, and a cluster that needs none pays nothing.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::access::Role;
use crate::config::{Config, EVOLVING_SPACES};
use crate::msgpack::Token;
use crate::space::{EXPIRY_INDEX, Engine, Field, FieldType, Index, Purpose, SpaceDef};
use crate::{BucketId, Result, key};

/// The results of a bucket's calls that had a request id.
pub const REQUESTS: &str = "_requests";
/// A bucket's [`Message`]s that have yet to arrive, and its [`OutboxCounter`].
pub const OUTBOX: &str = "_outbox";
/// A bucket's [`Receipt`]s, and the messages to it that keep failing.
pub const INBOX: &str = "_inbox";
/// The latest writes to shared spaces.
pub const SHARED_LOG: &str = "_shared_log";
/// The write that a replicaset's copies of the shared spaces reflect.
pub const SHARED_VERSION: &str = "_shared_version";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InternalSpaces {
    Requests,
    Messages,
    Shared,
}

impl InternalSpaces {
    /// Returns the group of a space whose rows a backup has.
    pub fn backed_up(name: &str) -> Option<Self> {
        match name {
            REQUESTS => Some(Self::Requests),
            OUTBOX | INBOX => Some(Self::Messages),
            _ => None,
        }
    }

    /// Adds the group's missing spaces. They take an engine that the application already uses,
    /// because its triggers may not expect moves of any other.
    pub fn add_to(self, config: &mut Config, default: Engine) -> Result<()> {
        use FieldType::{Int, String};
        let engine = config.user_spaces().next().map_or(default, |space| space.engine);
        let space = |name, purpose, key: &[&str], kind| SpaceDef {
            key: key.iter().map(|name| Field::new(*name, kind)).collect(),
            ..SpaceDef::new(name, engine, purpose)
        };
        let (what, spaces) = match self {
            Self::Requests => {
                let indexes = vec![Index::new(EXPIRY_INDEX, vec![Field::new("expires", Int)])];
                (
                    "a request id",
                    vec![SpaceDef {
                        indexes,
                        ..space(REQUESTS, Purpose::Internal, &["id"], String)
                    }],
                )
            }
            Self::Messages => (
                "a message",
                vec![
                    space(OUTBOX, Purpose::Internal, &["target", "number"], Int),
                    space(INBOX, Purpose::Internal, &["source", "number"], Int),
                ],
            ),
            Self::Shared => (
                "a shared space",
                vec![
                    space(SHARED_LOG, Purpose::Internal, &["number"], Int),
                    space(SHARED_VERSION, Purpose::Copy, &["id"], Int),
                ],
            ),
        };
        config.require_format(EVOLVING_SPACES, what)?;
        for space in spaces {
            if config.space_named(&space.name).is_err() {
                config.add_space(space);
            }
        }
        Ok(())
    }
}

/// The stored key of a row of the outbox or the inbox. `peer` is the other bucket.
pub fn message_key(peer: BucketId, number: u64) -> Vec<u8> {
    key::of(&[Token::Int(peer.into()), Token::Int(number.into())])
}

/// A call that a committed transaction has ordered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub source: BucketId,
    pub target: BucketId,
    /// It rises with each message of the source, from 1 up.
    pub number: u64,
    /// The encoded key, by which a restore onto other buckets finds the target.
    pub shard_key: Bytes,
    pub procedure: String,
    pub arguments: Bytes,
    /// The procedure runs with the rights of the call that sent it.
    pub role: Role,
}

/// The outbox's row for target 0 and number 0.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OutboxCounter {
    target: BucketId,
    number: u64,
    pub last: u64,
    pub waiting: u64,
}

/// The inbox's row for a source and number 0: that source's messages up to `last` have arrived.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub source: BucketId,
    number: u64,
    pub last: u64,
    pub time_ms: u64,
}

impl Receipt {
    pub fn of(message: &Message, time_ms: u64) -> Self {
        Self { source: message.source, number: 0, last: message.number, time_ms }
    }
}

/// Any row of the outbox or the inbox. Only a [`Message`] has a number above 0.
#[derive(Deserialize)]
pub struct Numbered {
    pub number: u64,
}
