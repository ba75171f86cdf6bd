//! A member whose files were damaged while it was down recovers, or refuses to start.

use std::fs;
use std::path::{Path, PathBuf};

use bucketry_testkit::processes::{ProcessCluster, run};

use crate::{fill, sorted_lines};

/// A member that was killed, with rows in its checkpoint and in the log behind that.
struct Crashed {
    cluster: ProcessCluster,
    rows: Vec<String>,
    dir: PathBuf,
    segment: PathBuf,
}

impl Crashed {
    fn new() -> Self {
        let mut cluster = ProcessCluster::start(&[1], 10, &[]);
        cluster.ok("space create kv --key id:int");
        fill(&cluster, "kv", 100);
        cluster.members[0].process.stop();
        cluster.members[0].restart();
        fill(&cluster, "kv", 200);
        let (rows, dir) = (sorted_lines(&cluster.ok("export kv")), cluster.member_dir(0));
        cluster.members[0].process.kill();
        let segment = fs::read_dir(dir.join("log")).unwrap().next().unwrap().unwrap().path();
        Self { cluster, rows, dir, segment }
    }

    #[track_caller]
    fn assert_recovers(&mut self) {
        self.cluster.members[0].restart();
        assert_eq!(sorted_lines(&self.cluster.ok("export kv")), self.rows);
        self.cluster.members[0].process.kill();
    }

    /// Puts the file back afterwards.
    #[track_caller]
    fn assert_refuses(&self, file: &Path, damage: impl FnOnce(Vec<u8>) -> Option<Vec<u8>>) {
        let intact = fs::read(file).unwrap();
        match damage(intact.clone()) {
            Some(damaged) => fs::write(file, damaged).unwrap(),
            None => fs::remove_file(file).unwrap(),
        }
        let start = run(self.cluster.command(&["storage", "--dir"]).arg(&self.dir));
        assert_eq!(start.fails(1, &[file.to_str().unwrap(), "restore"]).stdout, "");
        fs::write(file, intact).unwrap();
    }
}

#[test]
fn a_torn_tail_is_cut_off_and_no_acknowledged_row_with_it() {
    let mut member = Crashed::new();
    // The start of the file's first frame stands in for one that was being written.
    let torn = fs::read(&member.segment).unwrap()[16..40].to_vec();
    for tail in [torn[..5].to_vec(), torn.clone(), [torn, vec![0; 4096]].concat()] {
        fs::write(&member.segment, [fs::read(&member.segment).unwrap(), tail].concat()).unwrap();
        member.assert_recovers();
    }
}

#[test]
fn a_changed_shortened_or_missing_file_is_refused_by_name_and_nothing_is_lost() {
    let mut member = Crashed::new();
    let named = ["checkpoint", "manifest", "enrolment"].map(|name| member.dir.join(name));
    for file in named.iter().chain([&member.segment]) {
        for place in [|_| 3, |len| len / 2, |len| len - 2] as [fn(usize) -> usize; 3] {
            member.assert_refuses(file, |mut bytes| {
                let at = place(bytes.len());
                bytes[at] ^= 0x10;
                Some(bytes)
            });
        }
        member.assert_refuses(file, |bytes| Some(bytes[..bytes.len().min(200) / 2].to_vec()));
        if !file.ends_with("checkpoint") {
            member.assert_refuses(file, |_| None);
        }
    }
    member.assert_recovers();
}

#[test]
fn a_missing_checkpoint_is_made_up_for_by_a_whole_log() {
    let mut member = Crashed::new();
    fs::remove_file(member.dir.join("checkpoint")).unwrap();
    member.assert_recovers();
}

#[test]
fn a_restart_does_not_need_room_to_note_the_same_address_again() {
    let mut member = Crashed::new();
    fs::create_dir(member.dir.join("member.new")).unwrap();
    member.assert_recovers();
}
