//! Starts, signals and reaps real `bucketry` processes, for tests and benchmarks.
//!
//! Every wait is bounded, and a process is killed when its handle is dropped.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// The `bucketry` binary that cargo built along with the running test.
pub fn binary() -> PathBuf {
    let beside = || std::env::current_exe().unwrap().parent().unwrap().with_file_name("bucketry");
    std::env::var_os("CARGO_BIN_EXE_bucketry").map_or_else(beside, PathBuf::from)
}

/// Long enough for a heavily loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` finds something.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_millis(2), PATIENCE / 1200));
    }
}

/// A loopback address with port 0. On Linux the host is one of its own, so that nothing else can
/// take the port while its server is down.
pub fn free_address() -> String {
    match cfg!(target_os = "linux") {
        true => {
            format!("127.{}.{}.{}:0", fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255))
        }
        false => "127.0.0.1:0".into(),
    }
}

/// The binary with these arguments, and none of the caller's `BUCKETRY_` settings.
pub fn bucketry(arguments: &[&str]) -> Command {
    program(&binary(), arguments)
}

/// The same for another release's binary.
pub fn program(binary: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(binary);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"BUCKETRY_") && name != "BUCKETRY_LOG" {
            command.env_remove(name);
        }
    }
    command.args(arguments).stdin(Stdio::null());
    command
}

/// A running process whose output goes to files.
pub struct Process {
    child: Child,
    name: String,
    files: TempDir,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let files = TempDir::new().unwrap();
        let file = |name| File::create(files.path().join(name)).unwrap();
        let child = command.stdout(file("out")).stderr(file("err")).spawn().unwrap();
        Self { child, name: format!("{:?}", command.get_args().collect::<Vec<_>>()), files }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The command's standard input must have been piped.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    fn text(&self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.files.path().join(file)).unwrap()).into_owned()
    }

    pub fn stdout(&self) -> String {
        self.text("out")
    }

    pub fn stderr(&self) -> String {
        self.text("err")
    }

    /// Waits for a server's `ready ADDR`, and returns the address.
    #[track_caller]
    pub fn ready(&mut self) -> String {
        eventually("a server to be ready", || {
            assert_eq!(self.child.try_wait().unwrap(), None, "{} has ended", self.name);
            Some(self.stdout().strip_prefix("ready ")?.strip_suffix('\n')?.to_owned())
        })
    }

    /// The rest of the first line on standard error that starts with `prefix`.
    #[track_caller]
    pub fn noted(&self, prefix: &str) -> String {
        self.stderr().lines().find_map(|line| line.strip_prefix(prefix)).expect(prefix).to_owned()
    }

    /// `Signal::STOP` pauses the process and `Signal::CONT` wakes it.
    pub fn signal(&mut self, signal: Signal) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> Output {
        let status = eventually(&self.name, || self.child.try_wait().unwrap());
        Output { status, stdout: self.stdout(), stderr: self.stderr(), name: self.name.clone() }
    }

    /// SIGTERM, which must end it with status 0.
    #[track_caller]
    pub fn stop(&mut self) -> Output {
        self.signal(Signal::TERM);
        self.wait().ok()
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- standard error of {}\n{}", self.name, self.stderr());
        }
    }
}

/// What a process left behind.
#[derive(Debug)]
pub struct Output {
    pub name: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

#[track_caller]
pub fn run(command: &mut Command) -> Output {
    Process::spawn(command).wait()
}

impl Output {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status.code(), Some(0), "{}: {}{}", self.name, self.stdout, self.stderr);
        self
    }

    /// Checks the exit status, and that standard error says each of `parts`.
    #[track_caller]
    pub fn fails(self, status: i32, parts: &[&str]) -> Self {
        assert_eq!(self.status.code(), Some(status), "{self:#?}");
        assert!(parts.iter().all(|part| self.stderr.contains(part)), "{parts:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stdout)
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }
}

/// A `bucketry storage` process that can be started again on its directory and address.
pub struct Member {
    pub replicaset: String,
    pub address: String,
    pub process: Process,
    command: Command,
}

impl Member {
    /// Keeps its data in `dir`, unless `flags` has `--postgres`.
    #[track_caller]
    pub fn start(replicaset: &str, dir: &Path, flags: &[&str]) -> Self {
        Self::start_of(&binary(), replicaset, dir, flags)
    }

    /// Starts another release's binary.
    #[track_caller]
    pub fn start_of(binary: &Path, replicaset: &str, dir: &Path, flags: &[&str]) -> Self {
        let listening = |address: &str| {
            let mut command =
                program(binary, &["storage", "--replicaset", replicaset, "--listen", address]);
            if !flags.contains(&"--postgres") {
                command.arg("--dir").arg(dir);
            }
            command.args(flags);
            command
        };
        let mut process = Process::spawn(&mut listening(&free_address()));
        let address = process.ready();
        Self { replicaset: replicaset.into(), command: listening(&address), address, process }
    }

    /// Kills it if it still runs, and starts it again.
    #[track_caller]
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command);
        assert_eq!(self.process.ready(), self.address);
    }

    /// Stops it cleanly, and starts another release with the same flags.
    #[track_caller]
    pub fn switch_to(&mut self, binary: &Path) {
        self.process.stop();
        let mut command = program(binary, &[]);
        command.args(self.command.get_args());
        self.command = command;
        self.restart();
    }
}

/// Members in one temporary directory, and commands aimed at them.
pub struct Cluster {
    pub members: Vec<Member>,
    flags: Vec<String>,
    dir: TempDir,
}

impl Cluster {
    /// No member yet. Each will be started with `flags`.
    pub fn empty(flags: &[&str]) -> Self {
        let flags = flags.iter().map(|flag| flag.to_string()).collect();
        Self { members: Vec::new(), flags, dir: TempDir::new().unwrap() }
    }

    /// Starts and initializes `rs1`, `rs2` and so on, each with as many members as `sizes` says.
    #[track_caller]
    pub fn start(sizes: &[usize], buckets: u32, flags: &[&str]) -> Self {
        let mut cluster = Self::empty(flags);
        let named = (1..).zip(sizes).map(|(n, size)| cluster.spawn(&format!("rs{n}"), *size));
        let named: Vec<_> = named.collect();
        run(bucketry(&["init", "--buckets", &buckets.to_string()]).args(named)).ok();
        cluster
    }

    /// Starts waiting members, and returns `NAME=ADDR[,ADDR]` for `init` or `replicaset add`.
    #[track_caller]
    pub fn spawn(&mut self, replicaset: &str, members: usize) -> String {
        let first = self.members.len();
        for number in first..first + members {
            let flags: Vec<_> = self.flags.iter().map(String::as_str).collect();
            self.members.push(Member::start(replicaset, &self.member_dir(number), &flags));
        }
        format!("{replicaset}={}", self.addresses()[first..].join(","))
    }

    pub fn member_dir(&self, number: usize) -> PathBuf {
        self.dir.path().join(format!("member{number}"))
    }

    pub fn addresses(&self) -> Vec<String> {
        self.members.iter().map(|member| member.address.clone()).collect()
    }

    /// A client command that knows every member, and runs in the cluster's directory.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = bucketry(arguments);
        command.env("BUCKETRY_CLUSTER", self.addresses().join(",")).current_dir(self.dir.path());
        command
    }

    /// Runs a command line whose arguments hold no spaces.
    #[track_caller]
    pub fn run(&self, line: &str) -> Output {
        run(&mut self.command(&line.split_whitespace().collect::<Vec<_>>()))
    }

    /// The same, for a command that must succeed.
    #[track_caller]
    pub fn ok(&self, line: &str) -> Output {
        self.run(line).ok()
    }

    /// Writes a file that commands find under `name`.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }
}
