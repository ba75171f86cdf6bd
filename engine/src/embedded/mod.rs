//! The embedded engine: one replicated log that feeds memory and disk spaces.
