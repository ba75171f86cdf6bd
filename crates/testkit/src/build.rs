//! Finds out what this machine lacks, and writes the macro behind `#[needs(..)]`.
//!
//! The test runner can report a test as ignored only if that is known when the test is compiled.
//! So each need is probed here, and again after a change to its variable or to the programs on
//! `PATH`. Where `BUCKETRY_TEST_OPTIONAL` is set, only the needs that it lists are probed. Tests
//! with other needs then always run, and fail if something is missing. That also lets CI build the
//! tests while it still installs programs.

pub mod installed;

use std::env;
use std::path::Path;
use std::process::Command;

use installed::{Binaries, DATA, POSTGRES, PYTHON, RELEASE, VSHARD};

const SCRIPTS: &str = "../../tests/clients/scripts";

/// A name, the variable that says where the thing is, what to do without it, and a probe.
type Need = (&'static str, Option<&'static str>, &'static str, fn() -> bool);

#[rustfmt::skip]
const NEEDS: [Need; 15] = [
    ("postgres_15", Some(POSTGRES), "install PostgreSQL 15 or later", || has_postgres(15)),
    ("postgres_17", Some(POSTGRES), "install PostgreSQL 17 or later", || has_postgres(17)),
    ("postgres_18", Some(POSTGRES), "install PostgreSQL 18 or later", || has_postgres(18)),
    ("chromium", None, "install Chromium", || runs("chromium", &["--version"])),
    ("curl", None, "install curl", || runs("curl", &["--version"])),
    ("nats", None, "install nats-server", || runs("nats-server", &["--version"])),
    ("openssl", None, "install OpenSSL", || runs("openssl", &["version"])),
    ("prlimit", None, "install util-linux", || runs("prlimit", &["--version"])),
    ("tarantool", None, "install Tarantool", || runs("tarantool", &["--version"])),
    ("node_client", None, "run `npm ci` in tests/clients/scripts", has_node_client),
    ("python_client", Some(PYTHON), "run `pip install tarantool`", has_python_client),
    ("python_drivers", Some(PYTHON), "run `pip install psycopg[binary] django`", has_python_drivers),
    ("vshard", Some(VSHARD), "get a checkout of vshard", || is_set(VSHARD)),
    ("last_release", Some(RELEASE), "build the last release's binary", || is_set(RELEASE)),
    ("data", Some(DATA), "get regions.csv and csv-spectrum", || is_set(DATA)),
];

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some()
}

fn runs(program: &str, arguments: &[&str]) -> bool {
    Command::new(program).args(arguments).output().is_ok_and(|run| run.status.success())
}

fn has_postgres(version: u32) -> bool {
    Binaries::find(version).is_some()
}

fn has_node_client() -> bool {
    Path::new(SCRIPTS).join("node_modules/tarantool-driver").exists() && runs("node", &["-v"])
}

fn has_python_client() -> bool {
    is_set(PYTHON) || runs("python3", &["-c", "import tarantool"])
}

fn has_python_drivers() -> bool {
    is_set(PYTHON) || runs("python3", &["-c", "import django, psycopg"])
}

fn main() {
    println!("cargo::rerun-if-env-changed=BUCKETRY_TEST_OPTIONAL");
    let optional = env::var("BUCKETRY_TEST_OPTIONAL").ok();
    if optional.is_none() {
        println!("cargo::rerun-if-env-changed=PATH");
        // Cargo would take a missing directory as changed at every build.
        let programs = installed::listed("PATH").into_iter().filter(|dir| dir.is_absolute());
        for dir in programs.chain([SCRIPTS.into()]).filter(|dir| dir.is_dir()) {
            println!("cargo::rerun-if-changed={}", dir.display());
        }
    }
    let mut rules = String::from("([] $($test:tt)*) => { $($test)* };\n");
    for (name, variable, remedy, probe) in NEEDS {
        let mut outcome = "::bucketry_testkit::ignore_unless! { [$($($rest)*)?] $($test)* }".into();
        if optional.as_ref().is_none_or(|names| names.split(',').any(|each| each == name)) {
            variable.inspect(|variable| println!("cargo::rerun-if-env-changed={variable}"));
            if !probe() {
                let hint = variable.map(|it| format!(" (see {it})")).unwrap_or_default();
                outcome = format!("#[ignore = \"needs {name}: {remedy}{hint}\"] $($test)*");
            }
        }
        rules += &format!("([{name} $(, $($rest:tt)*)?] $($test:tt)*) => {{ {outcome} }};\n");
    }
    let file = Path::new(&env::var_os("OUT_DIR").unwrap()).join("ignore_unless.rs");
    std::fs::write(file, format!("#[macro_export]\nmacro_rules! ignore_unless {{\n{rules}}}\n"))
        .unwrap();
}
