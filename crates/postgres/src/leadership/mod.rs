//! Which member leads, and what it offers while it does.

pub mod election;
mod health;
mod leader;
pub mod member;
