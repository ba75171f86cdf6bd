//! A shell in which a page's commands run as its reader would type them.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStdin, Stdio};

use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::{Process, Signal, binary, program};
use bucketry_testkit::{installed, own_host, wait_for};
use rustix::process::{Pid, kill_process_group};
use tempfile::TempDir;

use super::page::{Step, is_like, read, steps};

/// The shell prints this and the exit status after each command.
const END: &str = "<end ";

/// Its background jobs end with it.
pub struct Shell {
    process: Process,
    input: ChildStdin,
    /// What stands in for `127.0.0.1`.
    host: String,
    replacements: Vec<(String, String)>,
    dir: TempDir,
}

impl Shell {
    /// Starts in an empty directory, with a loopback host of its own for each host of the manual.
    pub fn new() -> Self {
        let (host, dir) = (own_host(), tempfile::tempdir().unwrap());
        let path = [binary().parent().unwrap().into()].into_iter().chain(installed::listed("PATH"));
        let mut bash = program(Path::new("bash"), &["-o", "pipefail"]);
        bash.env_clear().env("PATH", std::env::join_paths(path).unwrap()).env("HOME", dir.path());
        bash.env("BUCKETRY_CLUSTER", format!("{host}:3311")).current_dir(dir.path());
        let mut process = Process::spawn(bash.stdin(Stdio::piped()).process_group(0));
        let input = process.take_stdin();
        let mut shell = Self { process, input, host, replacements: Vec::new(), dir };
        shell.send("exec 2>&1", |_| true);
        for number in 1..=5 {
            shell.replace(&format!("db{number}.example"), &own_host());
        }
        shell.replace("127.0.0.1", &shell.host.clone());
        shell.replace("DNS:", "IP:");
        shell.replace("/etc/bucketry/", "");
        shell.replace("/backups/", "");
        shell.replace(" --follow", "");
        shell
    }

    /// Has `psql` and URLs without a host use this server.
    pub fn with_postgres(server: &Server) -> Self {
        let (mut shell, programs) = (Self::new(), server.binaries.directory.display());
        let login = format!("PGHOST=127.0.0.1 PGUSER=postgres PGPORT={}", server.port);
        shell.send(&format!("export {login} PATH='{programs}':$PATH"), |_| true);
        shell.replace("postgres://app@db1/shop", "postgres:///shop");
        shell.replace("postgres://app@db2/shop", "postgres:///shop2");
        shell
    }

    /// Changes this text in every later command.
    pub fn replace(&mut self, shown: &str, used: &str) {
        self.replacements.push((shown.into(), used.into()));
    }

    /// Runs commands that are not on the page.
    pub fn script(&mut self, commands: &str) {
        let lines = Vec::from_iter(commands.lines().map(str::trim_start));
        self.run_all(&steps(&format!("```sh\n{}\n```", lines.join("\n"))));
    }

    pub fn follow(&mut self, page: &str) {
        self.follow_with(page, &[]);
    }

    /// Runs a page's commands. Each script runs before the first command that contains its text.
    pub fn follow_with(&mut self, page: &str, scripts: &[(&str, &str)]) {
        let (steps, mut next) = (steps(&read(page)), 0);
        assert!(!steps.is_empty(), "{page} has no command");
        for (text, script) in scripts {
            let place = steps.iter().position(|step| step.command.contains(text)).expect(text);
            self.run_all(&steps[next..place]);
            self.script(script);
            next = place;
        }
        self.run_all(&steps[next..]);
    }

    pub fn run_all(&mut self, steps: &[Step]) {
        steps.iter().for_each(|step| self.run(step));
    }

    fn run(&mut self, step: &Step) {
        let mut command = step.command.split("  #").next().unwrap().trim().to_owned();
        let is_server = ["storage", "dev", "gateway"]
            .iter()
            .any(|name| command.starts_with(&format!("bucketry {name} ")));
        if is_server && step.output.is_none() {
            command = format!("{} 2>>servers.log &", command.trim_end_matches('&'));
        }
        for (shown, used) in &self.replacements {
            command = command.replace(shown, used);
        }
        // On hosts of their own, members have the same path.
        command = command.replace("/var/lib/bucketry", "\"$(mktemp -d -p .)\"");
        let owed = step.output.as_ref().map_or(is_server.into(), Vec::len);
        let is_whole =
            |output: &str| !command.ends_with('&') || output.matches('\n').count() >= owed;
        let (status, output) = self.send(&command, is_whole);

        let lines = output.lines().filter(|line| !line.starts_with("waiting up to "));
        let output = Vec::from_iter(lines).join("\n").replace(&self.host, "127.0.0.1");
        let expected = step.output.as_ref().map_or("...".into(), |lines| lines.join("\n"));
        assert!(is_like(&expected, &output), "$ {command}\n{output}\nThe page has:\n{expected}");
        let fails = expected.to_lowercase().contains("error:");
        assert_eq!(status != "0", fails, "$ {command}\n{output}");
    }

    /// Returns the exit status and the output, once that is whole.
    fn send(&mut self, command: &str, is_whole: impl Fn(&str) -> bool) -> (String, String) {
        let start = self.process.stdout().len();
        writeln!(self.input, "{command}\necho \"{END}$?\"").unwrap();
        wait_for(command, || {
            let printed = self.process.stdout().split_off(start);
            let (before, rest) = printed.split_once(END)?;
            let (status, after) = rest.split_once('\n')?;
            let output = before.to_owned() + after;
            is_whole(&output).then(|| (status.to_owned(), output))
        })
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let group = Pid::from_raw(self.process.id().cast_signed()).unwrap();
        kill_process_group(group, Signal::KILL).ok();
        if std::thread::panicking() {
            eprintln!("{:?}", std::fs::read_to_string(self.dir.path().join("servers.log")));
        }
    }
}
