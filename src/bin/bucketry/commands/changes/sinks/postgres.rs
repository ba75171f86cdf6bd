//! Keeps a PostgreSQL database equal to the cluster. The cursor commits with the rows, so each
//! change takes effect once.

use std::collections::{BTreeMap, BTreeSet};

use bucketry::{Change, Cursor, Error, Event, Result, Router, Sink, SinkStart};
use bucketry_core::SpaceId;
use bucketry_pg_client::{Connection, Database};
use bucketry_tasks::OwnedTasks;

use super::table::SinkTable;

/// The lock keeps two first starts from creating the tables at once.
const PREPARE: &str = "
    BEGIN; SELECT pg_advisory_xact_lock(1651862390);
    CREATE TABLE IF NOT EXISTS _bucketry_feeds (feed text PRIMARY KEY, spaces text[] NOT NULL, claim bigint NOT NULL, cursor bytea);
    CREATE TABLE IF NOT EXISTS _bucketry_tables (relation regclass PRIMARY KEY, name text NOT NULL, feed text NOT NULL, space text NOT NULL);
    COMMIT; BEGIN";
/// Takes the feed over. The row lock waits for a commit that an earlier run has left under way. A
/// table that is gone or renamed voids the cursor.
const CLAIM: &str = "
    INSERT INTO _bucketry_feeds AS f VALUES ($1, $2, 1) ON CONFLICT (feed) DO UPDATE SET claim = f.claim + 1,
        cursor = CASE WHEN NOT EXISTS (SELECT FROM _bucketry_tables t
            WHERE t.feed = $1 AND to_regclass(t.name) IS DISTINCT FROM t.relation) THEN f.cursor END
    RETURNING claim, cursor, spaces";
const SAVE: &str = "UPDATE _bucketry_feeds SET cursor = $3 WHERE feed = $1 AND claim = $2";
const RELEASE: &str = "
    WITH released AS (DELETE FROM _bucketry_tables WHERE feed = $1 AND space = coalesce($2, space) RETURNING *)
    SELECT name FROM released WHERE to_regclass(name) = relation";

pub struct PostgresSink {
    database: Database,
    feed: String,
    /// The spaces that the feed is limited to, if any.
    spaces: Vec<String>,
    router: Router,
    tasks: OwnedTasks,
    session: Option<SinkSession>,
}

struct SinkSession {
    connection: Connection,
    /// Each start raises this number, which shuts out the one before.
    claim: i64,
    /// A space that has been dropped has no table.
    tables: BTreeMap<SpaceId, Option<SinkTable>>,
}

impl PostgresSink {
    pub async fn new(
        url: &str,
        feed: String,
        spaces: Vec<String>,
        router: &Router,
    ) -> Result<Self> {
        let database =
            Database::parse(url).await?.with_application_name(format!("bucketry feed {feed}"));
        let database = bucketry_postgres::with_fixed_settings(database);
        Ok(Self {
            database,
            feed,
            spaces,
            router: router.clone(),
            tasks: OwnedTasks::default(),
            session: None,
        })
    }

    /// Empties the table of a space, or all that this feed has filled.
    async fn release(&self, connection: &Connection, space: Option<&str>) -> Result<()> {
        for row in connection.query(RELEASE, &[&self.feed, &space]).await? {
            connection.script(&format!("TRUNCATE {}", row.get::<_, &str>(0))).await?;
        }
        Ok(())
    }

    async fn save(&self, session: &SinkSession, cursor: Option<Vec<u8>>) -> Result<()> {
        match session.connection.execute(SAVE, &[&self.feed, &session.claim, &cursor]).await? {
            0 => Err(Error::blocked(format!(
                "another sink has taken over feed {:?}; run one at a time",
                self.feed
            ))),
            _ => Ok(()),
        }
    }

    async fn add_table(&self, session: &mut SinkSession, space: SpaceId) -> Result<()> {
        if !session.tables.contains_key(&space) {
            let config = self.router.inner().refresh(self.router.deadline()).await?;
            let table = match config.space(space) {
                Some(space) => Some(SinkTable::open(&session.connection, &self.feed, space).await?),
                None if space < config.next_space => None,
                None => {
                    return Err(Error::unavailable("the catalog's latest spaces cannot be read"));
                }
            };
            session.tables.insert(space, table);
        }
        Ok(())
    }

    async fn store(&self, session: &mut SinkSession, events: &[Event]) -> Result<()> {
        let mut by_space = BTreeMap::<SpaceId, Vec<&Change>>::new();
        for event in events {
            match event {
                Event::Change(change) => {
                    by_space.entry(change.space_id()).or_default().push(change)
                }
                Event::CreateSpace { space, .. } => {
                    self.add_table(session, space.clone().into_def().id).await?
                }
                Event::DropSpace { name, .. } => {
                    self.release(&session.connection, Some(name)).await?;
                    session.tables.clear();
                }
                _ => {}
            }
        }
        for (space, changes) in by_space {
            self.add_table(session, space).await?;
            if let Some(Some(table)) = session.tables.get(&space) {
                table.apply(&session.connection, &changes).await?;
            }
        }
        Ok(())
    }
}

impl Sink for PostgresSink {
    async fn open(&mut self) -> Result<SinkStart> {
        self.session = None;
        let connection = Connection::open(&self.database, &self.tasks).await?;
        if connection
            .script("SELECT to_regclass('bucketry._setup')")
            .await?
            .iter()
            .any(Option::is_some)
        {
            return Err(Error::invalid(
                "that database is a replicaset of a cluster; name one for reports alone",
            ));
        }
        connection.script(PREPARE).await?;
        let row = connection.row(CLAIM, &[&self.feed, &self.spaces]).await?;
        let spaces: Vec<String> = row.get(2);
        if BTreeSet::from_iter(&spaces) != BTreeSet::from_iter(&self.spaces) {
            let flag = if spaces.is_empty() {
                "no --space".into()
            } else {
                format!("--space {}", spaces.join(","))
            };
            return Err(Error::invalid(format!(
                "this copy began with {flag}; give the same, or use another --name"
            )));
        }
        let cursor = row.get::<_, Option<&[u8]>>(1).map(Cursor::from_bytes).transpose()?;
        let mut session = SinkSession { connection, claim: row.get(0), tables: BTreeMap::new() };
        if cursor.is_none() {
            self.release(&session.connection, None).await?;
            for space in self.router.admin().spaces().await? {
                if self.spaces.is_empty() || self.spaces.iter().any(|name| name == space.name()) {
                    self.add_table(&mut session, space.into_def().id).await?;
                }
            }
        }
        session.connection.commit("COMMIT").await?;
        self.session = Some(session);
        Ok(cursor.map_or(SinkStart::Snapshot, |cursor| SinkStart::After(cursor.into())))
    }

    async fn write(&mut self, events: &[Event], cursor: &Cursor) -> Result<()> {
        // Dropping the session rolls back.
        let mut session =
            self.session.take().ok_or_else(|| Error::unavailable("the sink is closed"))?;
        if let Some(Event::AlterSpace { name, .. }) =
            events.iter().find(|it| matches!(it, Event::AlterSpace { .. }))
        {
            self.save(&session, None).await?;
            return Err(Error::unavailable(format!(
                "space {name:?} was altered, so the copy begins anew"
            )));
        }
        session.connection.script("BEGIN").await?;
        self.save(&session, Some(cursor.to_bytes())).await?;
        for run in events.chunk_by(|a, b| matches!((a, b), (Event::Change(_), Event::Change(_)))) {
            self.store(&mut session, run).await?;
        }
        session.connection.commit("COMMIT").await?;
        self.session = Some(session);
        Ok(())
    }
}
