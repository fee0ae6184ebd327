//! The manual, held to the product: its blocks, its links, its length and its first task.

mod blocks;
mod links;
mod trial;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bench::repository;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// A Markdown file of the repository.
#[derive(Default)]
struct Page {
    /// From the root of the clone.
    path: PathBuf,
    blocks: Vec<Block>,
    /// Code within a line.
    spans: Vec<String>,
    links: Vec<String>,
    headings: Vec<String>,
}

struct Block {
    /// `FILE:LINE`
    place: String,
    language: String,
    text: String,
}

impl Page {
    fn read(path: impl Into<PathBuf>) -> Result<Self> {
        let mut page = Self {
            path: path.into(),
            ..Self::default()
        };
        let source = std::fs::read_to_string(repository().join(&page.path))?;
        let mut text = String::new();
        for (event, range) in Parser::new_ext(&source, Options::ENABLE_TABLES).into_offset_iter() {
            match event {
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    let line = source[..range.start].matches('\n').count() + 1;
                    page.blocks.push(Block {
                        place: format!("{}:{line}", page.path.display()),
                        language: match kind {
                            CodeBlockKind::Fenced(language) => language.into_string(),
                            CodeBlockKind::Indented => String::new(),
                        },
                        text: String::new(),
                    });
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Text(words) => text.push_str(&words),
                Event::Code(code) => {
                    text.push_str(&code);
                    page.spans.push(code.into_string());
                }
                Event::End(TagEnd::Heading(_)) => page.headings.push(text.clone()),
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.last_mut().unwrap().text = text.clone();
                }
                _ => {}
            }
        }
        Ok(page)
    }

    fn all() -> Result<Vec<Self>> {
        files(&["*.md"])?.into_iter().map(Self::read).collect()
    }
}

/// The files of the clone that match, without those that git ignores.
fn files(patterns: &[&str]) -> Result<Vec<PathBuf>> {
    let mut git = std::process::Command::new("git");
    git.current_dir(repository());
    git.args([
        "ls-files",
        "--cached",
        "--others",
        "--exclude-standard",
        "--",
    ]);
    let listing = String::from_utf8(git.args(patterns).output()?.stdout)?;
    ensure!(!listing.is_empty(), "git lists no {patterns:?}");
    Ok(listing.lines().map(PathBuf::from).collect())
}

#[test]
fn the_manual_has_at_most_24000_words() -> Result<()> {
    let mut words = 0;
    for path in files(&["README.md", "docs/*.md"])? {
        let text = std::fs::read_to_string(repository().join(path))?;
        words += text.split_whitespace().count();
    }
    assert!(words <= 24_000, "it has {words}");
    Ok(())
}
