//! A status in Prometheus's text format.

use std::collections::BTreeMap;

use crate::{MemberStatus, ReplicasetStatus, Status};

#[derive(Default)]
struct Exposition(String);

type Labels<'a> = Vec<(&'static str, &'a str)>;

impl Exposition {
    fn family<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, f64)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP bucketry_{name} {help}\n# TYPE bucketry_{name} {kind}\n");
        for (labels, value) in samples {
            let pairs = labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escaped(text)));
            let pairs = pairs.collect::<Vec<_>>().join(",");
            let labels = if pairs.is_empty() { pairs } else { format!("{{{pairs}}}") };
            self.0 += &format!("bucketry_{name}{labels} {value}\n");
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) {
        self.family(name, help, value.into().map(|value| (Vec::new(), value)));
    }
}

fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

pub fn render(status: Option<&Status>) -> String {
    let mut out = Exposition::default();
    out.single("up", "Whether the cluster's status could be read.", f64::from(status.is_some()));
    if let Some(status) = status {
        cluster(&mut out, status);
        replicasets(&mut out, status);
        members(&mut out, status);
    }
    out.0
}

fn cluster(out: &mut Exposition, status: &Status) {
    let (rebalancer, unknown) = (&status.rebalancer, status.unknown_buckets.len() as f64);
    out.single("bucket_count", "The buckets of the cluster.", f64::from(status.bucket_count));
    out.single("unknown_buckets", "Buckets that no answering leader owns.", unknown);
    out.single(
        "balanced",
        "Whether nothing is left to move or clean up.",
        f64::from(status.balanced),
    );
    out.single(
        "rebalancer_paused",
        "Whether the rebalancer is paused.",
        f64::from(rebalancer.paused),
    );
    out.single("moves_running", "Buckets on the move.", status.moves.len() as f64);
    out.single(
        "moves_planned",
        "Moves yet to start.",
        rebalancer.planned.map(|count| count as f64),
    );
    out.single("alerts", "Alerts of any code.", status.alerts.len() as f64);

    let mut codes = BTreeMap::<&str, f64>::new();
    status.alerts.iter().for_each(|alert| *codes.entry(&alert.code).or_default() += 1.0);
    out.family(
        "alert",
        "Alerts by code.",
        codes.into_iter().map(|(code, n)| (vec![("code", code)], n)),
    );

    let feeds = || status.feeds.iter().map(|feed| (vec![("feed", feed.name.as_str())], feed));
    let unread = feeds().map(|(labels, feed)| (labels, feed.unread_bytes as f64));
    out.family("feed_unread_bytes", "Log that a named feed has yet to read.", unread);
    let lost = feeds().map(|(labels, feed)| (labels, f64::from(feed.lost)));
    out.family("feed_lost", "Whether history that a named feed needs is gone.", lost);
}

fn replicasets(out: &mut Exposition, status: &Status) {
    let mut each = |name, help, value: fn(&ReplicasetStatus) -> Option<f64>| {
        let samples = status.replicasets.iter().filter_map(|replicaset| {
            Some((vec![("replicaset", replicaset.name.as_str())], value(replicaset)?))
        });
        out.family(name, help, samples);
    };
    each("replicaset_weight", "Its share of the buckets.", |r| Some(r.weight));
    each("replicaset_has_leader", "Whether a leader answered.", |r| {
        Some(r.leader.is_some().into())
    });
    // Without a leader these are unknown, and a zero would look like a loss.
    each("replicaset_buckets", "Buckets that it owns.", |r| {
        r.leader.as_ref().map(|_| r.buckets.into())
    });
    each("replicaset_rows", "Roughly its rows.", |r| r.leader.as_ref().map(|_| r.rows as f64));
    each("replicaset_bytes", "Roughly their size.", |r| r.leader.as_ref().map(|_| r.bytes as f64));
}

fn members(out: &mut Exposition, status: &Status) {
    let all: Vec<(Labels<'_>, &MemberStatus)> = (status.replicasets.iter())
        .flat_map(|replicaset| replicaset.members.iter().map(move |member| (replicaset, member)))
        .map(|(r, m)| (vec![("replicaset", r.name.as_str()), ("member", m.address.as_str())], m))
        .collect();
    let flag = |of: fn(&MemberStatus) -> bool| {
        all.iter().map(move |(labels, member)| (labels.clone(), f64::from(of(member))))
    };
    out.family("member_up", "Whether it answered.", flag(|member| member.up));
    out.family("member_leader", "Whether it leads its replicaset.", flag(|member| member.leader));

    let mut counters = BTreeMap::<String, Vec<_>>::new();
    for (labels, member) in &all {
        for (name, count) in &member.counters {
            let name =
                name.trim_end_matches("_total").replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            counters
                .entry(format!("{name}_total"))
                .or_default()
                .push((labels.clone(), *count as f64));
        }
    }
    for (name, samples) in counters {
        out.family(&name, "Counted since the member's process started.", samples);
    }
}
