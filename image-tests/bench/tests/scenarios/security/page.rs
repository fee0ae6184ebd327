//! Every "cannot" in docs/security.md names its tests, each in a comment: `<!--name-->`.

use std::path::Path;

use regex_lite::Regex;

use super::*;

/// The text of every Rust file and Terraform test below `folder`.
fn sources(folder: &Path, text: &mut String) -> Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with(".rs") || name.ends_with(".tftest.hcl") {
            *text += &std::fs::read_to_string(&path)?;
        } else if path.is_dir() && !name.starts_with('.') {
            sources(&path, text)?;
        }
    }
    Ok(())
}

/// Whether it is a test, or a part of a scenario. The compiler refuses a part that nothing calls.
fn is_a_test(name: &str, units: &str, scenarios: &str) -> bool {
    let test = format!(r"#\[(tokio::)?test[^\n]*\s+(async )?fn {name}\(|\nrun .{name}. \{{");
    scenarios.contains(&format!("fn {name}("))
        || Regex::new(&test).is_ok_and(|test| test.is_match(units))
}

/// The promises that name no test before their sentence ends, and the names that are no test's.
fn gaps(page: &str, is_a_test: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    let (comment, end) = (Regex::new(r"<!--(\w+)-->")?, Regex::new(r"\.(\s|$)|\n\n")?);
    let promises = Regex::new(r"(?i)\s(cannot|can't|can never)\b")?;
    let sentences = promises.split(page).skip(1);
    let sentences = sentences.filter_map(|rest| end.split(rest).next());
    let untested = sentences.filter(|sentence| !sentence.ends_with("-->"));
    let names = comment.captures_iter(page).map(|it| it[1].to_owned());
    let unknown = names.filter(|name| !is_a_test(name));
    Ok(untested.map(str::to_owned).chain(unknown).collect())
}

#[test]
fn every_cannot_names_a_test_that_exists() -> Result<()> {
    let (mut units, mut scenarios) = (String::new(), String::new());
    for folder in ["agent/src", "agent/tests", "terraform/modules"] {
        sources(&repository().join(folder), &mut units)?;
    }
    let folder = repository().join("image-tests/bench/tests");
    sources(&folder, &mut scenarios)?;
    let exists = |name: &str| is_a_test(name, &units, &scenarios);

    let page = std::fs::read_to_string(repository().join("docs/security.md"))?;
    assert!(page.contains(" cannot "), "the page promises nothing");
    assert_eq!(gaps(&page, exists)?, [""; 0], "see docs/security.md");

    let flawed = "It cannot fly. It cannot swim<!--no_such_test-->. It cannot run<!--parse-->.";
    assert_eq!(gaps(flawed, exists)?, [" fly", "no_such_test", "parse"]);
    Ok(())
}
