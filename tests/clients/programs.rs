//! Runs the scripts beside these tests. Each is killed if its test ends first.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures::FutureExt;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(120);

fn scripts() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients/scripts")
}

fn left_out(what: &str) -> Option<Command> {
    bucketry_testkit::leave_out(what);
    None
}

fn runs(program: &str, arguments: &[&str]) -> bool {
    std::process::Command::new(program)
        .args(arguments)
        .output()
        .is_ok_and(|run| run.status.success())
}

/// Where `BUCKETRY_TEST_PYTHON` is set, as in CI, the stock clients are required.
pub fn python(script: &str) -> Option<Command> {
    let python = match std::env::var("BUCKETRY_TEST_PYTHON") {
        Ok(python) => python,
        Err(_) if runs("python3", &["-c", "import tarantool"]) => "python3".to_owned(),
        Err(_) => return left_out("Python with the package `tarantool`"),
    };
    let mut command = Command::new(python);
    command.arg(scripts().join(script));
    Some(command)
}

pub fn node(script: &str) -> Option<Command> {
    let installed = scripts().join("node_modules/tarantool-driver").exists();
    if std::env::var_os("BUCKETRY_TEST_PYTHON").is_none() && !installed {
        return left_out("Node.js, and `npm ci` in tests/clients/scripts");
    }
    let mut command = Command::new("node");
    command.arg(scripts().join(script));
    Some(command)
}

pub fn lua(script: &str) -> Option<Command> {
    if std::env::var_os("BUCKETRY_TEST_PYTHON").is_none() && !runs("tarantool", &["--version"]) {
        return left_out("the program `tarantool`");
    }
    let vshard = std::env::var("VSHARD_DIR").map(|dir| format!("{dir}/?.lua;{dir}/?/init.lua;"));
    let path = format!("{}/?.lua;{};", scripts().display(), vshard.unwrap_or_default());
    let mut command = Command::new("tarantool");
    command.arg(scripts().join(script)).env("LUA_PATH", path);
    Some(command)
}

pub fn lua_with_vshard(script: &str) -> Option<Command> {
    match std::env::var_os("VSHARD_DIR") {
        Some(_) => lua(script),
        None => left_out("VSHARD_DIR, the absolute path of a checkout of vshard"),
    }
}

pub struct Program {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    dir: tempfile::TempDir,
}

impl Program {
    pub fn start(command: &mut Command) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let log = std::fs::File::create(dir.path().join("stderr")).unwrap();
        command.current_dir(&dir).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, output, dir }
    }

    pub async fn line(&mut self) -> String {
        let line = timeout(PATIENCE, self.output.next_line()).await;
        line.ok().and_then(Result::unwrap).unwrap_or_else(|| panic!("no output:\n{}", self.log()))
    }

    /// Waits until the program prints a line that it has not printed yet.
    pub async fn fresh_line(&mut self) {
        while let Some(Ok(Some(_))) = self.output.next_line().now_or_never() {}
        self.line().await;
    }

    /// Requires the program to end well.
    pub async fn finish(&mut self) {
        let status = timeout(PATIENCE, self.child.wait()).await;
        assert!(status.is_ok_and(|status| status.unwrap().success()), "{}", self.log());
    }

    fn log(&self) -> String {
        let log = std::fs::read(self.dir.path().join("stderr")).unwrap();
        String::from_utf8_lossy(&log[log.len().saturating_sub(4000)..]).into_owned()
    }
}
