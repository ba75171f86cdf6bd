//! The commands and their flags.

use std::path::PathBuf;

use bucketry::Value;
use bucketry_formats::{CellType, Format, Ragged};
use clap::{Args, Subcommand, value_parser};
use encoding_rs::Encoding;

use super::examples;
use super::groups::*;
use super::servers::{Dev, GatewayFlags, StorageFlags};
use super::values::{self, Field, Replicaset};

#[derive(Subcommand)]
pub enum Command {
    /// Show the whole story in one process: load, grow under writes, read the changes, verify
    #[command(after_help = examples::DEMO)]
    Demo(Demo),
    /// Run a ready local cluster with a gateway, in the foreground
    #[command(after_help = examples::DEV)]
    Dev(Dev),
    /// Run one member of a replicaset
    #[command(after_help = examples::STORAGE)]
    Storage(StorageFlags),
    /// Run a router behind a socket, for other languages
    #[command(after_help = examples::GATEWAY)]
    Gateway(GatewayFlags),
    /// Form a cluster of waiting members and deal out the buckets; safe to repeat
    #[command(after_help = examples::INIT)]
    Init {
        #[arg(required = true, value_name = "NAME=ADDR[,ADDR]", value_parser = values::replicaset)]
        replicasets: Vec<Replicaset>,
        /// How many buckets the cluster has; only a restore changes it [default: 3000]
        #[arg(long, value_parser = value_parser!(u32).range(1..=1_000_000))]
        buckets: Option<u32>,
    },
    #[command(flatten)]
    Client(ClientCommand),
    /// Bring a backup up on waiting members
    #[command(after_help = examples::BACKUP)]
    Restore {
        dir: PathBuf,
        /// The new cluster [default: the members in --cluster, or else those of the backup]
        #[arg(value_name = "NAME=ADDR[,ADDR]", value_parser = values::replicaset)]
        replicasets: Vec<Replicaset>,
        /// How many buckets the new cluster has [default: as many as the backup]
        #[arg(long, value_parser = value_parser!(u32).range(1..=1_000_000))]
        buckets: Option<u32>,
    },
    /// Print a script that completes this command line in a shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
}

/// What needs a running cluster.
#[derive(Subcommand)]
pub enum ClientCommand {
    /// Show the replicasets, the bucket map, moves, feeds and alerts
    #[command(after_help = examples::STATUS)]
    Status,
    /// Fail unless every bucket has exactly one owner and no row lies outside its bucket
    #[command(after_help = examples::STATUS)]
    Check {
        /// Settle doubled and lost buckets, as after restoring one replicaset from an old copy
        #[arg(long)]
        repair: bool,
        /// Only say what --repair would do
        #[arg(long, requires = "repair")]
        dry_run: bool,
    },
    /// Add, weigh, lock and remove replicasets
    #[command(subcommand, after_help = examples::REPLICASET)]
    Replicaset(ReplicasetCommand),
    /// List, add, remove and promote the members of a replicaset
    #[command(subcommand, after_help = examples::MEMBER)]
    Member(MemberCommand),
    /// Adopt a PostgreSQL database as it is, while its application runs; safe to repeat
    #[command(after_help = examples::ADOPT)]
    Adopt(Adopt),
    /// Run SQL for one tenant, on the shared tables, or on every database
    #[command(after_help = examples::SQL)]
    Sql(SqlFlags),
    /// Apply the SQL files that are new, each on every database or on none
    #[command(after_help = examples::MIGRATE)]
    Migrate {
        /// A directory of files VERSION_NAME.sql
        dir: PathBuf,
        /// Record the files up to this version without running them, since another tool has
        #[arg(long, value_name = "VERSION")]
        baseline: Option<i64>,
    },
    /// Create, attach, list and drop spaces
    #[command(subcommand, after_help = examples::SPACE)]
    Space(SpaceCommand),
    /// Store a row, in place of any with its key
    #[command(after_help = examples::ROWS)]
    Put {
        space: String,
        #[arg(value_name = "JSON")]
        row: String,
    },
    /// Print a row as JSON, or `null`
    #[command(after_help = examples::ROWS)]
    Get(Keyed),
    /// Remove a row, if it is there
    #[command(after_help = examples::ROWS)]
    Delete(Keyed),
    /// Print the rows of a shard key, or of all, as JSON Lines
    #[command(after_help = examples::SELECT)]
    Select(SelectFlags),
    /// Run a procedure on the bucket of a shard key, and print its result as JSON
    #[command(after_help = examples::SELECT)]
    Call(CallFlags),
    /// Give up messages between buckets
    #[command(subcommand, after_help = examples::MESSAGE)]
    Message(MessageCommand),
    /// Print how many rows a space has
    #[command(after_help = examples::ROWS)]
    Count { space: String },
    /// Store the rows of a CSV, TSV or JSON file, in place of any with their keys
    #[command(after_help = examples::IMPORT)]
    Import {
        space: String,
        /// `-` is standard input
        file: PathBuf,
        /// Read and check the whole file, and store nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        reading: Reading,
    },
    /// Print a space's rows as JSON Lines, or as CSV
    #[command(after_help = examples::IMPORT)]
    Export {
        space: String,
        #[arg(long, default_value = "json")]
        format: Format,
    },
    /// Find, move and pin one bucket
    #[command(subcommand, after_help = examples::BUCKET)]
    Bucket(BucketCommand),
    /// Watch and steer the rebalancer
    #[command(subcommand, after_help = examples::REBALANCE)]
    Rebalance(RebalanceCommand),
    /// Print one replicaset's raw transactions as JSON Lines, from the oldest kept
    #[command(after_help = examples::LOG)]
    Log {
        replicaset: String,
        /// Go on with new transactions
        #[arg(long)]
        follow: bool,
        /// Leave out moves and the upkeep of views
        #[arg(long)]
        skip_marked: bool,
        /// Leave out those, and also the transactions that begin in these spaces
        #[arg(long, value_name = "SPACE[,SPACE]", value_delimiter = ',')]
        skip_marked_by: Vec<String>,
    },
    /// Print the cluster's user changes as JSON Lines
    #[command(after_help = examples::FEED)]
    Feed(FeedFlags),
    /// Create, read, verify and drop materialized views
    #[command(subcommand, after_help = examples::VIEW)]
    View(ViewCommand),
    /// Add, change, list and remove users
    #[command(subcommand, after_help = examples::USER)]
    User(UserCommand),
    /// Copy the whole cluster into a directory while it runs
    #[command(after_help = examples::BACKUP)]
    Backup { dir: PathBuf },
}

#[derive(Args)]
pub struct Demo {
    /// Grow one database to three, on scratch databases of this PostgreSQL server
    #[arg(long, value_name = "URL", conflicts_with = "input")]
    pub postgres: Option<String>,
    /// Load this CSV, TSV or JSON file in place of generated rows
    #[arg(long, value_name = "FILE", requires = "key")]
    pub input: Option<PathBuf>,
    /// The file's key
    #[arg(long, value_name = "F[,F]", requires = "input")]
    #[arg(value_delimiter = ',', value_parser = values::field)]
    pub key: Vec<Field>,
    /// How many rows to generate
    #[arg(long, default_value_t = 100_000, conflicts_with = "input")]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub rows: u32,
    /// How many buckets the cluster has; 300 with --postgres
    #[arg(long, default_value_t = 3000, value_parser = value_parser!(u32).range(3..=100_000))]
    #[arg(default_value_if("postgres", clap::builder::ArgPredicate::IsPresent, "300"))]
    pub buckets: u32,
    #[command(flatten)]
    pub reading: Reading,
}

#[derive(Args)]
pub struct SqlFlags {
    #[command(flatten)]
    pub scope: SqlScopeFlags,
    /// One statement or several, which make one transaction
    pub statement: String,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct SqlScopeFlags {
    /// Run it for the tenant with this id
    #[arg(long, allow_hyphen_values = true)]
    pub key: Option<String>,
    /// Write shared tables, on every database or on none
    #[arg(long)]
    pub shared: bool,
    /// Run it on every database, where it sees each sharded row once
    #[arg(long)]
    pub all: bool,
}

#[derive(Args)]
pub struct SelectFlags {
    pub space: String,
    /// One argument for each field of the shard key [default: all shard keys]
    #[arg(allow_negative_numbers = true)]
    pub shard_key: Vec<String>,
    /// Order and find the rows by this index [default: by the key]
    #[arg(long, value_name = "NAME")]
    pub index: Option<String>,
    /// The value of the first field, apart from a given shard key's; repeat it for the next
    #[arg(long, value_name = "V", allow_negative_numbers = true)]
    pub eq: Vec<String>,
    /// Stop after so many rows
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
}

#[derive(Args)]
pub struct CallFlags {
    /// The shard key as JSON: 7, '"seven"' or '[7, "a"]'
    #[arg(allow_negative_numbers = true, value_parser = values::json_key)]
    pub key: Value,
    pub procedure: String,
    /// An array of arguments, or else the only one
    #[arg(value_name = "JSON", allow_negative_numbers = true, value_parser = values::json_key)]
    pub arguments: Option<Value>,
    /// Run it as a read, which cannot write
    #[arg(long)]
    pub read_only: bool,
    /// Have it take effect once, however often it is run with this id
    #[arg(long, value_name = "ID", conflicts_with = "read_only")]
    pub request_id: Option<String>,
}

#[derive(Args)]
pub struct Keyed {
    pub space: String,
    /// One argument for each key field
    #[arg(required = true, allow_negative_numbers = true)]
    pub key: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Reading the file")]
pub struct Reading {
    /// Read a column as int, float or bool, and not as a string
    #[arg(long = "type", value_name = "F=TYPE")]
    #[arg(value_delimiter = ',', value_parser = values::column_type)]
    pub types: Vec<(String, CellType)>,
    /// The format, where the content does not tell it
    #[arg(long)]
    pub format: Option<Format>,
    /// The encoding, where it is not UTF-8 and no byte-order mark names it
    #[arg(long, value_name = "NAME", value_parser = values::encoding)]
    pub encoding: Option<&'static Encoding>,
    /// The character between cells, or `tab`
    #[arg(long, value_name = "CHAR", value_parser = values::delimiter)]
    pub delimiter: Option<u8>,
    /// Names to use in place of the header's; an empty name leaves its column out
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',')]
    pub columns: Option<Vec<String>>,
    /// How many lines stand above the table
    #[arg(long, value_name = "N")]
    pub skip_lines: Option<u64>,
    /// The first line is a header, which --columns replaces
    #[arg(long, requires = "columns", conflicts_with = "no_header")]
    pub header: bool,
    /// The first line is a row already
    #[arg(long, requires = "columns")]
    pub no_header: bool,
    /// Quotes are ordinary characters
    #[arg(long)]
    pub no_quotes: bool,
    /// What to do with a row that has more or fewer cells than the header
    #[arg(long)]
    pub ragged: Option<Ragged>,
    /// Floats are written 1,5
    #[arg(long)]
    pub decimal_comma: bool,
    /// Of different rows with one key, keep the last instead of stopping
    #[arg(long)]
    pub keep_last: bool,
    /// A cell or a JSON field with this text is null
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub null: Option<String>,
}
