//! Holds a migration to its scope and to an adoption's rules, inside its own transaction.
//!
//! PostgreSQL's locks tell which tables it has touched. Only those are looked at, and only new
//! tables and those with a new constraint are read, since their writers are waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::config::{Config, Setup, ViewDef};
use bucketry_core::space::SpaceDef;
use bucketry_core::{Error, Result, value};
use bucketry_pg_client::{Connection, Params};
use bucketry_rpc::messages::{
    AdoptionProblem, MigratedDatabase, MigrationScope, PlanAdoption, SpaceChanges, TableKind,
};

use super::plan::{self, Focus, USER_TABLES};
use super::{shared, steps};
use crate::database::settings;
use crate::rows::mismatch;
use crate::schema::{PgSchema, TableDescription, index};

const OBJECTS: &str =
    "SELECT oid FROM pg_constraint WHERE oid >= 16384 UNION ALL SELECT seqrelid FROM pg_sequence";
const SKIPPED: &str = "SELECT relation::oid FROM bucketry._skipped JOIN pg_class ON oid = relation";
/// DDL on a skipped table locks the shared tables that it refers to.
const REFERRED_TO_BY_SKIPPED: &str = "
    SELECT bucketry._root(confrelid) FROM pg_constraint WHERE contype = 'f'
        AND NOT bucketry._is_shared(conrelid) AND NOT bucketry._is_sharded(conrelid)";
const ALTERED: &str = "SELECT root FROM bucketry._locked() WHERE mode !~ '^(AccessShare|Row)'";
const REDEFINED: &str =
    "SELECT root FROM bucketry._locked() WHERE mode !~ '^(AccessShare|Row|ShareUpdate)'";
/// A cascade or a shared table's trigger may write a skipped table.
const WRITTEN: &str = "
    SELECT root FROM bucketry._locked() WHERE mode = 'RowExclusiveLock' AND NOT ($1 AND (
        EXISTS (SELECT FROM pg_constraint WHERE conrelid = root AND bucketry._is_shared(confrelid))
        OR EXISTS (SELECT FROM bucketry._locked() l JOIN pg_trigger ON tgrelid = l.root
            WHERE l.mode = 'RowExclusiveLock' AND bucketry._is_shared(l.root) AND NOT tgisinternal AND tgname !~ '^.?bucketry_')))";
const CONSTRAINED: &str = "SELECT bucketry._root(conrelid) FROM pg_constraint WHERE oid >= 16384 AND oid <> ALL ($1) AND contype IN ('c', 'f')";
const UNDIVIDED: &str = "
    SELECT DISTINCT (pg_identify_object('pg_class'::regclass, u.sequence, 0)).identity FROM bucketry._sequence_uses($1) u
    WHERE u.sequence <> ALL ($2) AND bucketry._has_peers() AND pg_sequence_last_value(u.sequence) IS NOT NULL
        AND NOT EXISTS (SELECT FROM bucketry._stride s WHERE s.sequence = u.sequence) ORDER BY 1";

type Oids = BTreeSet<u32>;
type Descriptions = BTreeMap<u32, Arc<TableDescription>>;

async fn oids(connection: &Connection, sql: &str, params: &Params<'_>) -> Result<Oids> {
    Ok(connection.query(sql, params).await?.iter().map(|row| row.get(0)).collect())
}

pub fn refusal(problems: &[AdoptionProblem]) -> Error {
    let texts = Vec::from_iter(problems.iter().map(|it| format!("{}; {}", it.message, it.remedy)));
    let has_flag = problems.iter().any(|it| it.flag.is_some());
    let place =
        if has_flag { "\nA flag goes in the first line, after `-- bucketry:`." } else { "" };
    mismatch(texts.join("\n") + place)
}

/// The database as it was when the migration began.
pub struct Migration {
    scope: MigrationScope,
    schema: Arc<PgSchema>,
    tables: Oids,
    skipped: Oids,
    referred_to: Oids,
    /// These are the constraints and sequences.
    objects: Vec<u32>,
}

impl Migration {
    pub async fn begin(
        connection: &Connection,
        schema: Arc<PgSchema>,
        scope: MigrationScope,
        id: Option<String>,
    ) -> Result<Self> {
        let name = match scope {
            MigrationScope::All => "all",
            MigrationScope::Shared => "shared",
            MigrationScope::First => "first",
        };
        let enter =
            "SELECT bucketry._begin_scope($1, $2), set_config('bucketry.holds', 'on', true)";
        connection.execute(enter, &[&name, &id]).await?;
        Ok(Self {
            scope,
            schema,
            tables: oids(connection, USER_TABLES, &[]).await?,
            skipped: oids(connection, SKIPPED, &[]).await?,
            referred_to: oids(connection, REFERRED_TO_BY_SKIPPED, &[]).await?,
            objects: Vec::from_iter(oids(connection, OBJECTS, &[]).await?),
        })
    }

    pub async fn finish(
        self,
        connection: &Connection,
        flags: PlanAdoption,
    ) -> Result<MigratedDatabase> {
        let leave = "SET CONSTRAINTS ALL IMMEDIATE; RESET SESSION AUTHORIZATION; RESET search_path; SELECT bucketry._check_scope()";
        connection.script(leave).await?;
        settings::fix(connection).await?;
        let now = oids(connection, USER_TABLES, &[]).await?;
        self.check_scope(connection, &now).await?;
        let new = &now - &self.tables;
        match self.scope {
            MigrationScope::All => return self.sort(connection, &now, new, flags).await,
            MigrationScope::First => {
                let sql = "INSERT INTO bucketry._skipped SELECT unnest($1::oid[]) FROM bucketry._skipped WHERE relation IS NULL";
                connection.execute(sql, &[&Vec::from_iter(new)]).await?;
            }
            MigrationScope::Shared => {}
        }
        Ok(MigratedDatabase::default())
    }

    /// Triggers have refused the writes to sharded and shared rows that the scope does not allow.
    async fn check_scope(&self, connection: &Connection, now: &Oids) -> Result<()> {
        let mut changed = &oids(connection, REDEFINED, &[]).await? | &(&self.tables - now);
        let (outside, what) = if self.scope == MigrationScope::First {
            let referred_to =
                &self.referred_to | &oids(connection, REFERRED_TO_BY_SKIPPED, &[]).await?;
            let mut outside = Oids::from_iter(self.schema.oids.iter().copied());
            for (oid, table) in
                TableDescription::of_all(connection, &Vec::from_iter(changed.clone())).await?
            {
                let earlier = self.schema.description(oid);
                if referred_to.contains(&oid) && earlier.is_some_and(|it| it.shape == table.shape) {
                    changed.remove(&oid);
                } else if table.is_shared {
                    outside.insert(oid);
                }
            }
            (outside, "is on every database, so its change needs a file that names no scope")
        } else {
            let is_shared = self.scope == MigrationScope::Shared;
            changed.extend(oids(connection, WRITTEN, &[&is_shared]).await?);
            let what =
                "is skipped, so its change needs a file whose first line is `-- bucketry: first`";
            (self.skipped.clone(), what)
        };
        let Some(oid) = changed.intersection(&outside).next() else { return Ok(()) };
        let name: Option<String> = connection
            .value("SELECT (SELECT relname::text FROM pg_class WHERE oid = $1)", &[oid])
            .await?;
        Err(Error::invalid(format!(
            "{} {what}",
            name.as_deref().unwrap_or("a table that it drops")
        )))
    }

    async fn sort(
        &self,
        connection: &Connection,
        now: &Oids,
        new: Oids,
        flags: PlanAdoption,
    ) -> Result<MigratedDatabase> {
        let used = oids(connection, "SELECT bucketry._used_tables()", &[]).await?;
        let is_flagged = |(space, table): &(&Arc<SpaceDef>, &Arc<TableDescription>)| {
            let mut flagged = SpaceDef::clone(space);
            table.accept(&mut flagged, &flags);
            flagged != ***space
        };
        let mut touched = &oids(connection, ALTERED, &[]).await? | &new;
        touched.extend(self.schema.described().filter(is_flagged).map(|it| it.1.oid));
        let tables = TableDescription::of_all(connection, &Vec::from_iter(&touched & now)).await?;
        let (mut changes, config) = self.follow_tables(now, &tables)?;
        let setup = Setup { config: Arc::new(config), ..Setup::clone(&self.schema.setup) };
        let schema = self.schema.under(connection, Arc::new(setup)).await?;

        let mut shared = Vec::from_iter(tables.values().filter(|it| it.is_shared).map(|it| it.oid));
        let mut sharded = Vec::from_iter(schema.described().map(|it| it.1.oid));
        if let Some(request) = adoption(&schema, flags) {
            let read = &oids(connection, CONSTRAINED, &[&self.objects]).await? | &new;
            let focus = Focus { new: new.clone(), altered: tables.keys().copied().collect(), read };
            let plan = plan::make(connection, &schema, &request, Some(&focus)).await?;
            if !plan.problems.is_empty() {
                return Err(refusal(&plan.problems));
            }
            for (name, planned) in &plan.tables {
                let table = tables.values().find(|it| it.name == *name && new.contains(&it.oid));
                let list =
                    if planned.kind == TableKind::Shared { &mut shared } else { &mut sharded };
                list.extend(table.map(|it| it.oid));
            }
            for space in plan.spaces {
                if space.id == 0 && !space.is_shared_table() {
                    prepare(connection, &space, schema.setup.config.bucket_count).await?;
                }
                if schema.setup.space(space.id).is_none_or(|known| **known != space) {
                    changes.spaces.push(space);
                }
            }
        } else {
            let altered = schema.described().filter(|it| tables.contains_key(&it.1.oid));
            let problems =
                Vec::from_iter(altered.flat_map(|(space, it)| it.named_as(space).problems(space)));
            if !problems.is_empty() {
                return Err(refusal(&problems));
            }
        }

        let (mut shapes, mut checksums, mut numbered) =
            (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for table in tables.values() {
            if shared.contains(&table.oid) {
                // It may also have a new partition.
                connection.execute("SELECT bucketry._share($1::oid)", &[&table.oid]).await?;
                checksums
                    .insert(table.name.clone(), shared::checksum(connection, &table.name).await?);
            } else if sharded.contains(&table.oid) {
                numbered.push(&table.name);
            }
            shapes.insert(table.label.clone(), table.shape.clone());
        }
        let undivided = connection.query(UNDIVIDED, &[&numbered, &self.objects]).await?;
        if !changes.is_empty() {
            let sql = "INSERT INTO bucketry._space_changes VALUES (true, $1)";
            connection.execute(sql, &[&value::encode(&changes)?]).await?;
        }
        let undivided = undivided.iter().map(|row| row.get(0)).collect();
        let has_used_tenants = sharded.iter().any(|oid| used.contains(oid));
        Ok(MigratedDatabase { changes, shapes, checksums, has_used_tenants, undivided })
    }

    /// Returns what has become of the spaces that there were, and the config with that.
    fn follow_tables(&self, now: &Oids, altered: &Descriptions) -> Result<(SpaceChanges, Config)> {
        let mut config = Config::clone(&self.schema.setup.config);
        let number = config.migrated.unwrap_or(0) + 1;
        let mut changes = SpaceChanges { number, ..SpaceChanges::default() };
        let attached = config.spaces.iter_mut().filter(|space| space.table.is_some());
        for (space, oid) in attached.zip(&self.schema.oids) {
            let has_its_name = |it: &&Arc<TableDescription>| {
                it.label == space.name || Some(&it.name) == space.table.as_ref()
            };
            if let Some(other) =
                altered.values().filter(|it| it.oid != *oid && now.contains(oid)).find(has_its_name)
            {
                return Err(mismatch(format!(
                    "a table that was called {} is still the space {:?}; drop it in the same file, or give the new table another name",
                    other.label, space.name
                )));
            }
            let table = altered.get(oid).map(|it| it.table(space, config.bucket_count, "", now));
            match table {
                None if *oid == 0 || now.contains(oid) => {}
                Some(Err(error)) if !space.is_shared_table() => return Err(error),
                // A shared table with a new key becomes a new space.
                None | Some(Err(_)) => {
                    let mut views = config.views.iter();
                    let is_on_it =
                        |view: &&ViewDef| view.versions().any(|it| it.recipe.base == space.name);
                    if let Some(view) = views.find(is_on_it) {
                        let (view, base) = (&view.name, &space.name);
                        return Err(Error::blocked(format!(
                            "view {view:?} is built on {base:?}; drop the view first"
                        )));
                    }
                    changes.dropped.push(space.id);
                }
                Some(Ok(table)) => {
                    if let Some(renamed) = table.attached.and_then(|it| it.renamed) {
                        changes.spaces.push(renamed.clone());
                        *space = Arc::new(renamed);
                    }
                }
            }
        }
        config.spaces.retain(|space| !changes.dropped.contains(&space.id));
        Ok((changes, config))
    }
}

/// Returns the adoption that has sorted the other tables, with these flags.
fn adoption(schema: &PgSchema, flags: PlanAdoption) -> Option<PlanAdoption> {
    let (space, tenants) = schema.setup.config.tenants()?;
    let is_used = |name: &String| schema.described().any(|it| it.1.column(name).is_ok());
    Some(PlanAdoption {
        table: space.table.clone()?,
        shard_key: space.shard_key.clone(),
        column: flags.column.clone().or(tenants.column.clone().filter(is_used)),
        ..flags
    })
}

/// Gives a new table what its guard needs. Nobody else can see it yet, so it is done in one go.
async fn prepare(connection: &Connection, space: &SpaceDef, bucket_count: u32) -> Result<()> {
    let name = space.table.as_deref().unwrap_or_default();
    if let Some(add) = steps::add_key_column(name, space) {
        connection.script(&add).await?;
    }
    let table = TableDescription::of(connection, name).await?;
    let (oid, numbers) = (table.oid, table.bucket_numbers(space));
    let fill = format!(
        "SELECT bucketry._keep_original({oid}); SELECT bucketry._set_fill({oid}, 'bucketry._fill_key', '{numbers}')"
    );
    connection.script(&fill).await?;
    let fill = format!(
        "SELECT bucketry._fill_late(oid) FROM pg_class WHERE oid = ANY (bucketry._parts({oid})) AND relkind = 'r'"
    );
    connection.script(&fill).await?;
    index::build_unseen(
        connection,
        &table.table(&Arc::new(space.clone()), bucket_count, "", &Oids::new())?,
    )
    .await
}
