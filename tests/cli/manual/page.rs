//! Reads the pages of the manual, and the commands on them.

use std::path::{Path, PathBuf};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn read(page: impl AsRef<Path>) -> String {
    std::fs::read_to_string(root().join(page)).unwrap()
}

/// Every Markdown file of the manual, relative to the root.
pub fn pages() -> Vec<PathBuf> {
    let files = |dir: &'static str| {
        let entries = std::fs::read_dir(root().join(dir)).unwrap();
        entries.map(move |entry| Path::new(dir).join(entry.unwrap().file_name()))
    };
    files("").chain(files("docs")).filter(|it| it.extension() == Some("md".as_ref())).collect()
}

#[derive(Debug)]
pub struct Step {
    pub command: String,
    /// What a `console` block shows under the command.
    pub output: Option<Vec<String>>,
}

/// Returns the commands of the `sh` and `console` blocks, except of those that begin by building.
pub fn steps(text: &str) -> Vec<Step> {
    let mut steps = Vec::<Step>::new();
    for block in text.split("```").skip(1).step_by(2) {
        let (language, lines) = block.split_once('\n').unwrap();
        if !matches!(language, "sh" | "console") || lines.starts_with("cargo ") {
            continue;
        }
        let output = (language == "console").then(Vec::new);
        for line in lines.lines().filter(|line| output.is_some() || !line.is_empty()) {
            let command = match output {
                Some(_) => line.strip_prefix("$ "),
                None => Some(line).filter(|line| !line.starts_with([' ', '}'])),
            };
            match (command, steps.last_mut()) {
                (Some(it), _) => steps.push(Step { command: it.into(), output: output.clone() }),
                (None, Some(Step { output: Some(output), .. })) => output.push(line.into()),
                (None, last) => last.unwrap().command += &format!("\n{line}"),
            }
        }
    }
    steps
}

/// `...` stands for any text, and one space for any white space.
pub fn is_like(expected: &str, found: &str) -> bool {
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let (expected, found) = (words(expected), words(found));
    let Some((first, rest)) = expected.split_once("...") else { return expected == found };
    let (middle, last) = rest.rsplit_once("...").unwrap_or(("", rest));
    let inner = found.strip_prefix(first).and_then(|found| found.strip_suffix(last));
    let find = |found: &'_ str, part| found.split_once(part).map(|(_, after)| after.to_owned());
    inner
        .and_then(|it| middle.split("...").try_fold(it.to_owned(), |it, part| find(&it, part)))
        .is_some()
}

/// Returns what stands outside code blocks.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

/// Returns the anchors of a page's headings, as GitHub makes them.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |title: &str| {
        let kept = title.chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
        String::from_iter(kept).to_lowercase().replace(' ', "-")
    };
    let text = prose(page);
    text.lines()
        .filter_map(|line| Some(anchor(line.strip_prefix('#')?.split_once(' ')?.1)))
        .collect()
}

#[test]
fn every_link_leads_somewhere_and_the_readme_leads_to_every_page() {
    let (readme, mut broken) = (read("README.md"), Vec::new());
    for page in pages() {
        assert!(
            page == Path::new("README.md") || readme.contains(&format!("({})", page.display()))
        );
        let text = prose(&page);
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor);
            if !(root().join(&target).exists() && has_anchor()) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
