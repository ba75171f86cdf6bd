//! Runs the scripts beside these tests. Each is killed if its test ends first.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use bucketry_testkit::TIME_LIMIT;
use bucketry_testkit::installed::{PYTHON, VSHARD};
use futures::FutureExt;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

fn scripts() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients/scripts")
}

fn interpret(interpreter: &str, script: &str) -> Command {
    let mut command = Command::new(interpreter);
    command.arg(scripts().join(script));
    command
}

pub fn python(script: &str) -> Command {
    interpret(std::env::var(PYTHON).as_deref().unwrap_or("python3"), script)
}

pub fn node(script: &str) -> Command {
    interpret("node", script)
}

pub fn lua(script: &str) -> Command {
    let vshard = std::env::var(VSHARD).map(|dir| format!("{dir}/?.lua;{dir}/?/init.lua;"));
    let path = format!("{}/?.lua;{};", scripts().display(), vshard.unwrap_or_default());
    let mut command = interpret("tarantool", script);
    command.env("LUA_PATH", path);
    command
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
        let line = timeout(TIME_LIMIT, self.output.next_line()).await;
        line.ok().and_then(Result::unwrap).unwrap_or_else(|| panic!("no output:\n{}", self.log()))
    }

    /// Waits until the program prints a line that it has not printed yet.
    pub async fn fresh_line(&mut self) {
        while let Some(Ok(Some(_))) = self.output.next_line().now_or_never() {}
        self.line().await;
    }

    /// Requires the program to end well.
    pub async fn finish(&mut self) {
        let status = timeout(TIME_LIMIT, self.child.wait()).await;
        assert!(status.is_ok_and(|status| status.unwrap().success()), "{}", self.log());
    }

    fn log(&self) -> String {
        let log = std::fs::read(self.dir.path().join("stderr")).unwrap();
        String::from_utf8_lossy(&log[log.len().saturating_sub(4000)..]).into_owned()
    }
}
