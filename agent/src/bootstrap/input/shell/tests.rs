use std::io::Write;
use std::process::{Command, Stdio};

use proptest::prelude::*;

use super::*;
use crate::bootstrap::problem::Text;

fn read(script: &str) -> (Vec<Node>, Problems) {
    let mut problems = Problems::default();
    let (nodes, fault) = parse(&Traced::of(&Text::new("script", script)), &mut problems);
    if let Some(fault) = fault {
        problems.error(&fault.place, fault.value);
    }
    (nodes, problems)
}

/// With `?` for each expansion.
fn text(word: &Word) -> String {
    let piece = |piece: &Piece| match piece {
        Piece::Text { text, .. } => text.clone(),
        _ => "?".into(),
    };
    word.pieces.iter().map(piece).collect()
}

fn first_command(script: &str) -> Simple {
    match read(script).0.remove(0) {
        Node::Simple(command) => command,
        other => panic!("{other:?}"),
    }
}

fn bash_accepts(script: &str) -> bool {
    let mut bash = Command::new("bash");
    let bash = bash.args(["-O", "extglob", "-n"]).stdin(Stdio::piped());
    let mut bash = bash.stderr(Stdio::null()).spawn().unwrap();
    bash.stdin
        .take()
        .unwrap()
        .write_all(script.as_bytes())
        .unwrap();
    bash.wait().unwrap().success()
}

#[test]
fn syntax_is_judged_as_bash_judges_it() {
    for script in [
        "if a; then b; elif c\nthen d; else e; fi >log 2>&1",
        "case $a in\n (a|b) c;;\n # d\n *.e) f ;& \"g h\" )\n i\nesac",
        "for ((i = 0; i < 3; i++)); do ((j += i << 1)); done; for a; do :; done",
        "while read -r a; do b; done < <(c | d) &",
        "f() { a; }; function g { b; }; function h() (c)",
        "[[ $a =~ ^(b|c)+$ && ! -f d ||\n e < f ]] && g",
        "a=(1 'b)' # it's\n $(c)); d+=(e); ls !(f|g)",
        "a \"${b:-\"c}\"}\" ${d//\\}/e} $(( (1 + 2) * 3 )) $'\\'' `f \\`g\\``",
        "a=$(case b in b) c;; esac); d=$( (e) ); ((f) | g)",
        "cat <<A <<-'B' | c\nit's\nA\n\t$(\n\tB\nd",
        "a=$(cat <<E\n)\nE\n)",
        "exec > >(tee a | b) 2>&1; ! time c |& d",
        "if a; then b",
        "a; fi",
        "a 'b",
        "a $(b",
        "a | ",
        "a && ; b",
        "a (b)",
        "for a in b; c; done",
        "{ a }",
        "a >",
    ] {
        let script = format!("{script}\n");
        let problems = read(&script).1;
        assert_eq!(
            !problems.has_errors(),
            bash_accepts(&script),
            "{script}: {problems:?}"
        );
    }
}

#[test]
fn a_heredoc_expands_only_with_a_bare_delimiter() {
    for (script, expected) in [
        (
            "cat <<E\n a $b \\$c \\\nd \"\\\"\nE\n",
            " a ? $c d \"\\\"\n",
        ),
        ("cat << \\E\n$b\\\nE\n", "$b\\\n"),
        ("cat <<-\"E\"\n\t\t a\n\tE\n", " a\n"),
    ] {
        let [Redirect::Heredoc(body)] = &first_command(script).redirects[..] else {
            panic!("{script}");
        };
        assert_eq!(text(body.get().unwrap()), expected);
    }
}

#[test]
fn nesting_has_a_limit() {
    for opener in ["$(", "( ", "\"${a:-", "f() ", "if ", "a=("] {
        assert!(
            read(&opener.repeat(5000)).1.0[0].message.contains("deep"),
            "{opener}"
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn quoted_words_come_back(given in prop::collection::vec("[ -~\n]{0,12}", 0..5)) {
        let line = shlex::try_join(given.iter().map(String::as_str)).unwrap();
        let words = first_command(&format!("run {line}\n")).words;
        prop_assert_eq!(Vec::from_iter(words[1..].iter().map(text)), given);
    }

    #[test]
    fn any_script_is_read_to_its_end_or_to_one_of_its_lines(
        script in r#"(if |then |fi|case |in |esac|for |do |done|<<|E|é|\[\[ |[ \n\\'"`$(){};&|<>#=a]){0,30}"#,
    ) {
        for problem in read(&script).1.0 {
            prop_assert!(problem.place.excerpt().is_some(), "{problem:?}");
        }
    }
}
