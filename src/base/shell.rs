//! Quoting. Every piece of a user's text reaches a script through this module.

use std::borrow::Cow;

/// One word for any POSIX shell, standing for exactly `text`.
pub fn quote(text: &str) -> Cow<'_, str> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-./:,+@%".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        return Cow::Borrowed(text);
    }
    // sbatch refuses a script that holds CR LF, so the two are kept apart.
    Cow::Owned(format!("'{}'", text.replace('\'', r"'\''").replace("\r\n", "\r''\n")))
}

/// The same for a file's name, which need not be text.
pub fn quote_bytes(name: &[u8]) -> Vec<u8> {
    let pieces: Vec<_> = name.split(|byte| *byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}

/// A command line that runs exactly these words.
pub fn join(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    words.into_iter().map(|word| quote(word.as_ref()).into_owned()).collect::<Vec<_>>().join(" ")
}

/// A line that sets a shell variable. `name` must be an identifier.
pub fn assign(name: &str, value: &str) -> String {
    format!("{name}={}\n", quote(value))
}

pub fn export(name: &str, value: &str) -> String {
    format!("export {}", assign(name, value))
}

/// A command that writes `body` to the file `target`, which is already a shell word.
pub fn heredoc(target: &str, body: &str) -> String {
    with_input(&format!("cat >{target}"), body)
}

/// `command` with `body` as its input. That stays readable in the script, and gains a final newline if it has none.
pub fn with_input(command: &str, body: &str) -> String {
    let mut end = String::from("EOF");
    while body.contains(&end) {
        end.push('_');
    }
    let newline = if body.is_empty() || body.ends_with('\n') { "" } else { "\n" };
    format!("{command} <<'{end}'\n{body}{newline}{end}\n")
}

/// The value of an `#SBATCH` line, which sbatch splits by rules of its own.
pub fn directive_value(text: &str) -> Cow<'_, str> {
    if !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || "\"'\\#".contains(c)) {
        return Cow::Borrowed(text);
    }
    Cow::Owned(format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"")))
}

pub fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[expect(clippy::disallowed_methods, reason = "the oracle is a real shell")]
    fn run(shell: &str, script: &str) -> String {
        let output = std::process::Command::new(shell).args(["-c", script]).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    fn hostile() -> impl Strategy<Value = String> {
        let pieces = ["'", "\"", "\\", "$(id)", "`id`", "$HOME", "\n", "\r\n", " ", "*", "~", "!"];
        let more = ["#", ";", "é", "\t", "EOF", "\nEOF\n", "-n", "a=b", "{a,b}", "%s", "\\\n"];
        let piece = prop::sample::select([&pieces[..], &more[..]].concat()).prop_map(String::from);
        prop::collection::vec(prop_oneof![4 => piece, 1 => "\\PC"], 0..12).prop_map(|p| p.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn words_come_back_from_a_real_shell(words in prop::collection::vec(hostile(), 1..4)) {
            let script = format!("printf '%s\\0' {}", join(&words));
            prop_assert!(!script.contains("\r\n"));
            for shell in ["bash", "sh"] {
                prop_assert_eq!(run(shell, &script), words.join("\0") + "\0");
            }
        }

        #[test]
        fn exported_values_reach_a_child(value in hostile()) {
            prop_assert_eq!(run("bash", &(export("V", &value) + "printenv V")), value + "\n");
        }

        #[test]
        fn a_heredoc_writes_its_body(body in hostile()) {
            let body = body + "\n";
            prop_assert_eq!(run("bash", &heredoc("&1", &body)), body);
        }
    }
}
