//! What the gateway remembers of a database's catalog: its types, and what its functions leave in
//! a session.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::Instant;

use super::backend::{Backend, Rows};
use super::oids::{Shape, Types};
use crate::failure::{Failure, Outcome};
use crate::sql::{Body, Effects, NameHash, name_hash};

/// A change of the schema that did not go through this gateway is looked for this often.
const LIFETIME: Duration = Duration::from_secs(2);

const VERSION: &str = "
    SELECT pg_catalog.count(*), pg_catalog.sum(xmin::pg_catalog.text::pg_catalog.int8) FROM (
        SELECT xmin FROM pg_catalog.pg_type WHERE oid >= 16384
        UNION ALL SELECT xmin FROM pg_catalog.pg_proc WHERE oid >= 16384
        UNION ALL SELECT xmin FROM pg_catalog.pg_namespace WHERE oid >= 16384 AND nspname !~ '^pg_') rows";

/// An array goes by its element's name, since its own depends on what names were taken.
const TYPES: &str = "
    SELECT t.oid, pg_catalog.encode(pg_catalog.substr(pg_catalog.sha256(pg_catalog.convert_to(
            nspname || '.' || coalesce(e.typname || '[]', t.typname), pg_catalog.getdatabaseencoding())), 1, 8), 'hex'),
        CASE WHEN e.oid IS NULL THEN t.typtype ELSE 'a' END, coalesce(r.rngsubtype, m.rngtypid, t.typbasetype)
    FROM pg_catalog.pg_type t JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
    LEFT JOIN pg_catalog.pg_type e ON e.oid = t.typelem AND e.typarray = t.oid
    LEFT JOIN pg_catalog.pg_range r ON r.rngtypid = t.oid
    LEFT JOIN pg_catalog.pg_range m ON m.rngmultitypid = t.oid
    WHERE t.oid >= 16384";

const FUNCTIONS: &str = "
    SELECT pg_catalog.encode(pg_catalog.convert_to(proname, pg_catalog.getdatabaseencoding()), 'hex'),
        pg_catalog.encode(pg_catalog.convert_to(prosrc, pg_catalog.getdatabaseencoding()), 'hex'),
        prorettype = 'pg_catalog.trigger'::pg_catalog.regtype, prosqlbody IS NOT NULL AND prosqlbody::pg_catalog.text ~ (
            SELECT ':funcid (' || pg_catalog.string_agg(oid::pg_catalog.text, '|') || ') ' FROM pg_catalog.pg_proc
            WHERE proname IN ('set_config', 'pg_advisory_lock', 'pg_advisory_lock_shared', 'pg_try_advisory_lock', 'pg_try_advisory_lock_shared'))
    FROM pg_catalog.pg_proc p WHERE oid >= 16384 AND pronamespace <> 'bucketry'::pg_catalog.regnamespace AND NOT EXISTS (
        SELECT FROM pg_catalog.pg_depend WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e')";

#[derive(Default)]
pub struct Catalog {
    version: Rows,
    pub types: Types,
    /// These are the functions that have effects, themselves or through those that they call.
    functions: FxHashMap<NameHash, Effects>,
    /// Any statement may have these, since it may fire a trigger.
    triggers: Effects,
    /// These set one of the gateway's own settings, themselves or through those that they call.
    naming_functions: FxHashSet<NameHash>,
    /// Some function has an `EXCEPTION` clause.
    pub catches_errors: bool,
}

impl Catalog {
    /// Adds the effects of a statement that calls these functions.
    pub fn add_effects(&self, calls: &FxHashSet<NameHash>, effects: &mut Effects) {
        effects.merge(&self.triggers);
        calls.iter().filter_map(|name| self.functions.get(name)).for_each(|it| effects.merge(it));
    }

    pub fn names_tenant(&self, calls: &FxHashSet<NameHash>) -> bool {
        !self.naming_functions.is_disjoint(calls)
    }

    fn new(version: Rows, types: &Rows, functions: &Rows) -> Self {
        let types = Types::new(types.iter().filter_map(|row| {
            let inner = text(row, 3).parse().ok()?;
            let shape = match text(row, 2) {
                "a" => Shape::Array,
                "c" => Shape::Record,
                "d" => Shape::Domain(inner),
                "r" => Shape::Range(inner),
                "m" => Shape::Multirange(inner),
                _ => Shape::Plain,
            };
            Some((text(row, 0).parse().ok()?, u64::from_str_radix(text(row, 1), 16).ok()?, shape))
        }));
        let bodies = Vec::from_iter(functions.iter().map(|row| {
            let mut body = Body::of(&unhex(text(row, 1)));
            // A body in standard SQL is not read, since printing it would lock its tables. The query
            // only says whether it calls `set_config` or takes a session's lock.
            if text(row, 3) == "t" {
                (body.effects.settings, body.effects.leftovers) = (true, true);
            }
            (name_hash(&unhex(text(row, 0))), body, text(row, 2) == "t")
        }));
        let catches_errors = bodies.iter().any(|(_, body, _)| body.catches_errors);
        let mut catalog = Self { version, types, catches_errors, ..Self::default() };
        while bodies.iter().filter(|(name, body, _)| catalog.learn(*name, body)).count() > 0 {}
        for (name, ..) in bodies.iter().filter(|(.., is_trigger)| *is_trigger) {
            catalog.triggers.merge(catalog.functions.get(name).unwrap_or(&Effects::default()));
        }
        catalog
    }

    /// Returns whether the function has turned out to have more effects.
    fn learn(&mut self, name: NameHash, body: &Body) -> bool {
        let known = self.functions.get(&name).cloned().unwrap_or_default();
        let mut effects = known.clone();
        effects.merge(&body.effects);
        self.add_effects(&body.calls, &mut effects);
        let is_new = effects != known;
        if is_new {
            self.functions.insert(name, effects);
        }
        let names_tenant = body.names_tenant || self.names_tenant(&body.calls);
        (names_tenant && self.naming_functions.insert(name)) || is_new
    }
}

pub fn text(row: &[Option<Vec<u8>>], column: usize) -> &str {
    row.get(column).and_then(|value| str::from_utf8(value.as_deref()?).ok()).unwrap_or_default()
}

pub fn unhex(text: &str) -> Vec<u8> {
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    text.as_bytes().chunks(2).filter_map(byte).collect()
}

/// One database's catalog, and when it was last compared with the real one.
#[derive(Default)]
pub struct CatalogCache(Mutex<(Arc<Catalog>, Option<Instant>)>);

impl CatalogCache {
    pub fn get(&self) -> Arc<Catalog> {
        self.0.lock().0.clone()
    }

    pub fn is_due(&self) -> bool {
        self.0.lock().1.is_none_or(|compared| compared.elapsed() > LIFETIME)
    }

    pub fn expire(&self) {
        self.0.lock().1 = None;
    }

    /// Reads the catalog again if it has changed, as this connection sees it.
    pub async fn refresh(&self, backend: &mut Backend) -> Outcome<Arc<Catalog>> {
        let (mut catalog, version) = (self.get(), backend.query(VERSION).await?);
        if version != catalog.version {
            let (types, functions) = (backend.query(TYPES).await?, backend.query(FUNCTIONS).await?);
            let read =
                tokio::task::spawn_blocking(move || Catalog::new(version, &types, &functions));
            let stopped = |cause: tokio::task::JoinError| Failure::new("XX000", cause.to_string());
            catalog = Arc::new(read.await.map_err(stopped)?);
        }
        *self.0.lock() = (catalog.clone(), Some(Instant::now()));
        Ok(catalog)
    }
}
