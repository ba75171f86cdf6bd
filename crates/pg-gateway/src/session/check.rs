//! Finds out whether a statement with no tenant has read a sharded table, of which one database has
//! only some rows.
//!
//! Its locks show that, and another connection can see them while it runs. But a function that
//! catches an error loses its locks, and printing a view takes locks without reading. Where either
//! may happen, the tables' counts of scans are compared too.

use crate::failure::{self, Failure};

/// Lists the sharded tables that this connection has lately scanned, each with `OID:SCANS` as text.
const SCANS: &str = "
    SELECT tgrelid, tgrelid || ':' || scans AS count FROM pg_catalog.pg_trigger, LATERAL (
        SELECT pg_catalog.pg_stat_get_xact_numscans(tgrelid) + coalesce(pg_catalog.sum(pg_catalog.pg_stat_get_xact_numscans(indexrelid)), 0)
        FROM pg_catalog.pg_index WHERE indrelid = tgrelid) own (scans)
    WHERE tgname = 'bucketry_guard' AND scans > 0 AND NOT bucketry._is_shared(tgrelid)";

/// Which locks on a sharded table are a reason to refuse.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locks {
    Any,
    /// A write to a shared table also locks those that refer to it, which every database checks.
    SharedRead,
    /// The statement itself writes, so the triggers of its cascade may read their tenants' rows too.
    SharedWrite,
}

#[derive(Clone, Copy)]
pub struct TableCheck {
    pub locks: Locks,
    pub counts_scans: bool,
    /// The scans alone decide, unless the server does not count them.
    pub excuses_locks: bool,
}

impl TableCheck {
    /// What must run before the statement. A parallel worker's scans would not be counted.
    pub fn preparation(self) -> Option<String> {
        self.counts_scans.then(|| {
            format!(
                "SELECT pg_catalog.set_config('bucketry.scans', ARRAY(SELECT count FROM ({SCANS}) scans)::pg_catalog.text, true),
                    pg_catalog.set_config('max_parallel_workers_per_gather', '0', true)"
            )
        })
    }

    /// The part that another connection can carry out.
    pub fn of_locks(self) -> Self {
        Self { counts_scans: false, excuses_locks: false, ..self }
    }

    /// Names a sharded table that the backend with this process id has read.
    pub fn query(self, process: i32) -> String {
        let unless_written = |kind| {
            format!(
                "NOT EXISTS (SELECT FROM own WHERE mode = 'RowExclusiveLock' AND bucketry._is_{kind}(relation))"
            )
        };
        let mut counts = match self.locks {
            Locks::Any => "true".into(),
            Locks::SharedRead => {
                format!("(mode = 'AccessShareLock' OR {})", unless_written("shared"))
            }
            Locks::SharedWrite => {
                format!("mode = 'AccessShareLock' AND {}", unless_written("sharded"))
            }
        };
        if self.excuses_locks {
            counts += " AND pg_catalog.current_setting('track_counts') = 'off'";
        }
        let scanned = match self.counts_scans {
            true => format!(
                "UNION ALL SELECT tgrelid FROM ({SCANS}) scans
                WHERE count <> ALL (nullif(pg_catalog.current_setting('bucketry.scans', true), '')::pg_catalog.text[])"
            ),
            false => String::new(),
        };
        // A materialized view holds what its tables have on this database, and locks none of them.
        format!(
            "WITH RECURSIVE own AS (
                SELECT relation, mode FROM pg_catalog.pg_locks WHERE pid = {process} AND locktype = 'relation' AND relation >= 16384
                UNION SELECT pg_catalog.unnest(ARRAY(
                    SELECT refobjid FROM pg_catalog.pg_depend WHERE classid = rule.tableoid AND objid = rule.oid
                        AND refclassid = 'pg_catalog.pg_class'::pg_catalog.regclass)), 'AccessShareLock'
                FROM own, LATERAL (SELECT tableoid, oid FROM pg_catalog.pg_rewrite WHERE ev_class = relation AND ev_type = '1' OFFSET 0) rule)
            SELECT relation::pg_catalog.regclass FROM (
                SELECT relation FROM own WHERE bucketry._is_sharded(relation) AND {counts} {scanned}) found
            ORDER BY relation LIMIT 1"
        )
    }

    pub fn refusal(self, table: &[u8]) -> Failure {
        if self.locks == Locks::Any { failure::no_key(table) } else { failure::not_shared(table) }
    }
}
