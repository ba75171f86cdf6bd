//! Shards an application's data over replicasets, and moves it while the application runs.
