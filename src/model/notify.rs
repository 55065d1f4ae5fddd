//! `--notify`: who is told of a start after a long wait, and of the end.

use std::fmt;

use serde::{Deserialize, Serialize};

const LONGEST: usize = 2000;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notify {
    Mail(String),
    /// The URL is a secret.
    Webhook(String),
}

impl Notify {
    /// `none` is nobody. No error repeats the text, which may be a secret.
    pub fn parse(text: &str) -> Result<Option<Self>, String> {
        let text = text.trim();
        let after_scheme = text.strip_prefix("https://").or(text.strip_prefix("http://"));
        // Slurm hands an address to its mail program, as an argument.
        let is_word = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._+-='".contains(c))
        };
        let is_address = |own: &str| {
            own.split_once('@').is_some_and(|(name, host)| is_word(name) && is_word(host))
        };
        match after_scheme {
            _ if text.eq_ignore_ascii_case("none") => Ok(None),
            _ if text.len() > LONGEST => Err(format!("it may take at most {LONGEST} bytes")),
            Some(rest)
                if rest.starts_with(|c: char| c != '/')
                    && rest.chars().all(|c| c.is_ascii_graphic()) =>
            {
                Ok(Some(Self::Webhook(text.into())))
            }
            None if text.split(',').all(is_address) => Ok(Some(Self::Mail(text.into()))),
            _ => Err(
                "give an address such as me@example.org, a URL that starts with https://, or none"
                    .into(),
            ),
        }
    }

    pub fn address(&self) -> Option<&str> {
        if let Self::Mail(address) = self { Some(address) } else { None }
    }
}

/// A line of curl's configuration, by which a URL stays out of the list of processes.
pub fn curl_line(option: &str, value: &str) -> String {
    format!("{option} = \"{}\"\n", value.replace('\\', "\\\\").replace('"', "\\\""))
}

impl fmt::Debug for Notify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.address().unwrap_or("a webhook"))
    }
}

#[test]
fn only_an_address_or_a_url_is_taken() {
    for (text, expected) in [
        (" a.b+c@example.org,d@e ", "Some(a.b+c@example.org,d@e)"),
        ("https://example.org/hook?key=$(x)", "Some(a webhook)"),
        ("None", "None"),
    ] {
        assert_eq!(format!("{:?}", Notify::parse(text).unwrap()), expected);
    }
    for text in [
        "",
        "me",
        "-f@x",
        "a@b c@d",
        "a@b;id",
        "example.org/hook",
        "file:///x",
        "https://",
        "http://a\nb",
    ] {
        assert!(Notify::parse(text).is_err(), "{text}");
    }
}
