//! Env files, in the dotenv syntax that SkyPilot users already have.
//!
//! `dotenvy` differs from it where it hurts: it refuses `A=two words`, and drops the `$x` of a
//! password without a word.

use std::collections::HashMap;

use super::Assignment;
use super::variables::{
    MAX_ENVIRONMENT_BYTES, MAX_VARIABLE_BYTES, check_length, check_name, too_long,
};
use crate::base::error::Result;
use crate::base::text;
use crate::model::yaml::Report;

/// `ambient` is the caller's environment; a value that draws on it is a secret.
pub fn parse(
    name: &str,
    text: &str,
    ambient: impl Fn(&str) -> Option<String>,
) -> Result<Vec<Assignment>> {
    let mut report = Report::new(name);
    let mut found: Vec<Assignment> = Vec::new();
    // Where each name was last set, and the size of all values so far.
    let (mut latest, mut total) = (HashMap::<&str, usize>::new(), 0);
    let mut lines = (1..).zip(text.lines());
    while let Some((number, line)) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line = line
            .strip_prefix("export")
            .filter(|rest| rest.starts_with([' ', '\t']))
            .unwrap_or(line);
        // The line is not quoted back: it may be a secret.
        let Some((key, rest)) =
            line.split_once('=').filter(|(key, _)| check_name(key.trim()).is_ok())
        else {
            report.problem(number, "expected NAME=VALUE, with a name of letters, digits and _");
            continue;
        };
        let key = key.trim();
        let quote = rest.trim_start().chars().next().filter(|c| matches!(c, '"' | '\''));
        let raw = match quote {
            Some(quote) => {
                quoted(&rest.trim_start()[1..], quote, &mut lines.by_ref().map(|(_, l)| l))
            }
            None => {
                Ok(rest.split(" #").flat_map(|s| s.split("\t#")).next().unwrap_or("").trim().into())
            }
        };
        let Ok(raw) = raw.map_err(|why| report.problem(number, format!("{key}: {why}"))) else {
            continue;
        };
        let mut secret = false;
        let value = text::substitute(&raw, MAX_VARIABLE_BYTES, |reference, braced| {
            if !braced || quote == Some('\'') {
                return None;
            }
            let (wanted, default) =
                reference.split_once(":-").map_or((reference, None), |(w, d)| (w, Some(d)));
            let earlier = latest.get(wanted).map(|index| &found[*index]);
            let value = earlier
                .map(|e| (e.value.clone(), e.secret))
                .or_else(|| Some((ambient(wanted)?, true)));
            secret |= value.as_ref().is_some_and(|(_, secret)| *secret);
            value.map(|(value, _)| value).or(default.map(String::from)).or_else(|| {
                report.problem(
                    number,
                    format!("{key}: ${{{wanted}}} is not set; single quotes keep it as text"),
                );
                None
            })
        });
        let Some(value) = value.filter(|value| check_length(key, value).is_ok()) else {
            report.problem(number, too_long(key));
            break;
        };
        total += value.len();
        if total > MAX_ENVIRONMENT_BYTES {
            report.problem(
                number,
                "the values pass the limit of 1 MiB in all; send the long ones as files",
            );
            break;
        }
        latest.insert(key, found.len());
        found.push(Assignment { name: key.into(), value, secret });
    }
    report.finish().map(|_| found)
}

/// Reads up to the closing quote, which may be on a later line.
fn quoted<'a>(
    mut line: &'a str,
    quote: char,
    more: &mut dyn Iterator<Item = &'a str>,
) -> Result<String, &'static str> {
    let mut value = String::new();
    loop {
        let mut chars = line.chars();
        while let Some(c) = chars.next() {
            if c == quote {
                let after = chars.as_str().trim();
                let ended = after.is_empty() || after.starts_with('#');
                return if ended { Ok(value) } else { Err("text follows the closing quote") };
            }
            if c != '\\' {
                value.push(c);
                continue;
            }
            match (chars.next(), quote) {
                (Some('n'), '"') => value.push('\n'),
                (Some('t'), '"') => value.push('\t'),
                (Some('r'), '"') => value.push('\r'),
                (Some(escaped), _) if escaped == quote || escaped == '\\' => value.push(escaped),
                (other, _) => value.extend(std::iter::once('\\').chain(other)),
            }
        }
        line = more.next().ok_or("the quote is never closed")?;
        value.push('\n');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<String>> {
        let found = parse("f.env", text, |name| (name == "MINE").then(|| "m".into()))?;
        let show = |a: Assignment| {
            format!("{}={}{}", a.name, a.value, if a.secret { " (secret)" } else { "" })
        };
        Ok(found.into_iter().map(show).collect())
    }

    #[test]
    fn reads_what_people_write() {
        let text = "# top\nexport A=\"x y\" # why\n B = two words \nC='${A}\\n'\nD=\"1\n2\\t\\\"\"\n\n\
                    E=pa$s#1 # note\nF=${A}/${NO:-z}\nG=\nH=${MINE}\nexported=$(id)";
        let values =
            ["A=x y", "B=two words", "C=${A}\\n", "D=1\n2\t\"", "E=pa$s#1", "F=x y/z", "G="];
        assert_eq!(
            read(text).unwrap(),
            [&values[..], &["H=m (secret)", "exported=$(id)"]].concat()
        );
    }

    #[test]
    fn reports_every_bad_line_without_its_value() {
        let error = read("hunter2\nA=${NO}\nB='x' y\nC=\"open").unwrap_err();
        let places: Vec<_> = error.details.iter().map(|line| &line[..7]).collect();
        assert_eq!(places, ["f.env:1", "f.env:2", "f.env:3", "f.env:4"]);
        assert!(!error.to_string().contains("hunter2"));
    }
}
