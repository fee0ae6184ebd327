//! Every link leads somewhere, and every page has a link to it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bench::repository;
use regex_lite::Regex;

use super::{Page, files};

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = |letter: &char| letter.is_alphanumeric() || " -_".contains(*letter);
    let heading = String::from_iter(heading.chars().filter(kept));
    heading.to_lowercase().replace(' ', "-")
}

fn follow(from: &Path, link: &str) -> Result<()> {
    // Tests have no network.
    if link.starts_with("https://") {
        return Ok(reqwest::Url::parse(link).map(drop)?);
    }
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let path = match file {
        "" => from.to_owned(),
        file => from.with_file_name(file),
    };
    let found = repository().join(&path).canonicalize()?;
    ensure!(
        found.starts_with(repository().canonicalize()?),
        "it leaves the clone"
    );
    if !heading.is_empty() {
        let anchors = Vec::from_iter(Page::read(path)?.headings.iter().map(|it| anchor(it)));
        ensure!(
            anchors.iter().any(|it| it == heading),
            "that page has {anchors:?}"
        );
    }
    Ok(())
}

fn broken(from: &Path, link: &str) -> Option<String> {
    let error = follow(from, link).context(link.to_owned()).err()?;
    Some(format!("{}: {error:#}", from.display()))
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() -> Result<()> {
    let readme = Path::new("README.md");
    assert_eq!(broken(readme, "docs/health.md#the-gate"), None);
    for link in ["docs/health.md#the-door", "docs/absent.md", "#absent", ".."] {
        assert!(broken(readme, link).is_some(), "{link}");
    }

    let mut faults = Vec::new();
    for page in Page::all()? {
        faults.extend(page.links.iter().filter_map(|it| broken(&page.path, it)));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

#[test]
fn every_page_that_a_message_or_a_comment_names_is_there() -> Result<()> {
    let (name, mut faults) = (Regex::new(r"\bdocs/[a-z-]+\.md(#[a-z0-9-]+)?")?, Vec::new());
    let others = [
        ".",
        ":!*.md",
        ":!*/cases/*",
        ":!*/fixtures/*",
        ":!*/manual/links.rs",
    ];
    for path in files(&others)? {
        let text = std::fs::read(repository().join(&path))?;
        for found in name.find_iter(&String::from_utf8_lossy(&text)) {
            let fault = broken(Path::new("README.md"), found.as_str());
            faults.extend(fault.map(|it| format!("{}, as from {it}", path.display())));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

#[test]
fn the_readme_links_to_every_page() -> Result<()> {
    let links = Page::read("README.md")?.links;
    for page in files(&["docs/*.md", "CONTRIBUTING.md", "SECURITY.md"])? {
        assert!(links.iter().any(|it| page == Path::new(it)), "{page:?}");
    }
    Ok(())
}

#[test]
fn each_alert_has_a_section_of_the_runbook() -> Result<()> {
    let rules = std::fs::read_to_string(repository().join("monitoring/alerts.yaml"))?;
    let alerts = rules
        .lines()
        .filter_map(|it| it.trim().strip_prefix("- alert: "));
    let sections = Page::read("docs/runbook.md")?.headings;
    assert_eq!(Vec::from_iter(alerts), sections[1..]);
    Ok(())
}
