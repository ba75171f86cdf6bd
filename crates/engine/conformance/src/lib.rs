//! The promises of the engine traits, written against the traits alone.
//!
//! An engine joins with a test that implements [`Engines`] and calls [`run_on!`].

pub mod fixture;
pub mod log;
pub mod members;
pub mod moves;
pub mod transactions;

use std::sync::Arc;

use async_trait::async_trait;
use bucketry_engine::Engine;

/// Where one test's replicasets keep their data.
#[async_trait]
pub trait Engines: Send + Sync {
    /// Opens the only member of `replicaset`, at the address [`fixture::address`] gives it.
    /// Opening a name again, once its engine has been dropped, finds the same data.
    async fn open(&self, replicaset: &str) -> Arc<dyn Engine>;
}

/// Defines the suite's tests. Each gets the attribute, and evaluates `$lab` anew.
#[macro_export]
macro_rules! run_on {
    ($engines:expr) => {
        $crate::run_on!($engines, #[cfg(test)]);
    };
    ($engines:expr, #[$attribute:meta]) => {
        $crate::run_on!($engines, #[$attribute];
            members::the_first_identity_holds,
            members::what_was_committed_survives_a_shutdown,
            members::what_was_committed_survives_a_crash,
            members::a_leader_is_of_no_use_after_its_term,
            members::a_dropped_space_takes_its_rows_along,
            members::a_record_changes_only_from_the_expected_one,
            transactions::rows_come_back_byte_for_byte,
            transactions::a_transaction_sees_its_own_writes,
            transactions::an_unfinished_transaction_leaves_nothing,
            transactions::a_read_sees_one_snapshot,
            transactions::concurrent_increments_are_all_kept,
            transactions::local_rows_are_shared_by_all_buckets,
            transactions::a_scan_follows_key_order_within_its_bounds,
            transactions::a_scan_ends_with_the_row_that_reaches_a_limit,
            transactions::an_index_follows_its_rows,
            transactions::no_write_commits_under_a_changed_record,
            moves::a_copy_under_writes_ends_equal_to_its_source,
            moves::a_row_larger_than_a_chunk_travels_alone,
            moves::a_rewritable_space_travels_as_operations,
            moves::a_chunk_leaves_out_dropped_spaces,
            moves::only_a_transition_ends_a_freeze,
            moves::a_freeze_that_times_out_leaves_the_bucket_writable,
            moves::slowed_writers_take_longer,
            moves::clearing_empties_one_bucket_only,
            log::the_log_gives_changes_in_order_with_both_images,
            log::notes_take_their_place_among_the_changes,
            log::a_marker_is_first_in_move_transactions,
            log::readers_resume_from_any_position,
            log::a_waiting_reader_gets_the_next_commit,
            log::a_position_beyond_the_log_is_a_gap,
            log::a_snapshot_holds_exactly_the_log_up_to_its_position,
            log::holds_follow_the_feeds_and_never_move_back,
            log::the_hand_over_position_covers_the_last_sent_bucket,
        );
    };
    ($engines:expr, #[$attribute:meta]; $($module:ident :: $test:ident,)*) => {$(
        #[$attribute]
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $test() {
            let engines = $engines;
            $crate::fixture::soon($crate::$module::$test(&engines)).await;
        }
    )*};
}
