//! Small helpers for text that people wrote or will read.

use std::fmt::Display;

use crate::base::error::{Error, Result};

/// The longest path or URL that substituting variables may make.
pub const MAX_PATH_BYTES: usize = 16 << 10;

/// Decodes a file as editors save it: UTF-8 or UTF-16, with or without a BOM or CRLF.
pub fn decode(bytes: &[u8], name: &str) -> Result<String> {
    let (text, _, damaged) = encoding_rs::UTF_8.decode(bytes);
    let bad = text.find(|c| c == '\0' || (damaged && c == char::REPLACEMENT_CHARACTER));
    if let Some(at) = bad {
        let line = text[..at].matches('\n').count() + 1;
        return Err(Error::new(format!("{name}:{line}: this is not UTF-8 text"))
            .hint("save the file with the encoding UTF-8"));
    }
    Ok(unix_lines(&text))
}

/// The same for a file in which a stray byte is no error.
pub fn decode_lossy(bytes: &[u8]) -> String {
    unix_lines(&encoding_rs::UTF_8.decode(bytes).0)
}

pub fn unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Replaces each `$NAME` and `${NAME}` that `lookup` knows; the others stay as written.
/// `lookup` is also told whether the name stood in braces. `None` if the result passes `most` bytes.
pub fn substitute(
    text: &str,
    most: usize,
    mut lookup: impl FnMut(&str, bool) -> Option<String>,
) -> Option<String> {
    let mut pieces = text.split('$');
    let mut out = pieces.next().unwrap_or_default().to_string();
    for piece in pieces {
        let braced = piece.strip_prefix('{').and_then(|inner| inner.split_once('}'));
        let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let (name, rest) = braced.unwrap_or(piece.split_at(end.unwrap_or(piece.len())));
        match Some(name)
            .filter(|name| !name.is_empty())
            .and_then(|name| lookup(name, braced.is_some()))
        {
            Some(value) => out.extend([&value, rest]),
            None => out.extend(["$", piece]),
        }
        if out.len() > most {
            return None;
        }
    }
    (out.len() <= most).then_some(out)
}

/// Whether shell text has `$NAME` or `${NAME`.
pub fn uses_variable(script: &str, name: &str) -> bool {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    script.split('$').skip(1).any(|piece| {
        let rest = piece.strip_prefix('{').unwrap_or(piece).strip_prefix(name);
        rest.is_some_and(|rest| !rest.starts_with(is_in_name))
    })
}

/// Text from elsewhere, with its control characters spelled out so that no terminal obeys them.
/// Line breaks and tabs stay.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\n' | '\t' => out.push(c),
            _ if c.is_control() => out.extend(c.escape_default()),
            _ => out.push(c),
        }
    }
    out
}

/// The same for a cell or a label, which must also stay on its line.
pub fn printable_line(text: &str) -> String {
    printable(text).replace(['\n', '\t'], " ")
}

/// The known word that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    known
        .into_iter()
        .map(|option| (strsim::damerau_levenshtein(&word, &option.to_lowercase()), option))
        .filter(|(distance, option)| *distance <= (option.len().max(word.len()) / 3).max(1))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, option)| option)
}

/// "; did you mean `x`?", or nothing when no known word is close.
pub fn did_you_mean<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    closest(word, known).map(|near| format!("; did you mean `{near}`?")).unwrap_or_default()
}

/// An HTTP URL without the `user:password@` in it, and that part.
pub fn split_credentials(url: &str) -> (String, Option<&str>) {
    let split = || {
        let (scheme, rest) =
            url.split_once("://").filter(|(scheme, _)| scheme.starts_with("http"))?;
        let (credentials, _) = rest.split('/').next()?.rsplit_once('@')?;
        Some((format!("{scheme}://{}", &rest[credentials.len() + 1..]), Some(credentials)))
    };
    split().unwrap_or((url.into(), None))
}

/// "1 node", "2 nodes".
pub fn count(n: impl Display, noun: &str) -> String {
    let n = n.to_string();
    format!("{n} {noun}{}", if n == "1" { "" } else { "s" })
}

/// "a", or "a and 2 more".
pub fn and_more(first: impl Display, total: usize) -> String {
    if total > 1 { format!("{first} and {} more", total - 1) } else { first.to_string() }
}

pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// A span in its two largest units: "45s", "3m 2s", "2d 4h".
pub fn duration(seconds: i64) -> String {
    let s = seconds.max(0);
    let parts = [(s / 86400, 'd'), (s / 3600 % 24, 'h'), (s / 60 % 60, 'm'), (s % 60, 's')];
    let shown = parts.iter().skip_while(|(n, _)| *n == 0).take(2).filter(|(n, _)| *n > 0);
    let shown: Vec<_> = shown.map(|(n, unit)| format!("{n}{unit}")).collect();
    if shown.is_empty() { "0s".into() } else { shown.join(" ") }
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows = rows.into_iter().map(|row| row.into_iter().map(|cell| printable_line(&cell)));
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in ["é\nb".as_bytes(), "\u{feff}é\r\nb".as_bytes(), "é\rb".as_bytes(), &utf16]
        {
            assert_eq!(decode(saved, "f").unwrap(), "é\nb");
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        assert_eq!(decode(b"a\ncaf\xe9", "f").unwrap_err().message, "f:2: this is not UTF-8 text");
    }

    #[test]
    fn substitutes_whole_names_once() {
        let lookup = |name: &str, _| (name == "A").then(|| "$A".to_string());
        assert_eq!(
            substitute("${A}x $A/ $AB ${B} $ ${A:-z} 5$", 99, lookup).unwrap(),
            "$Ax $A/ $AB ${B} $ ${A:-z} 5$"
        );
        assert_eq!(substitute("${A}x/$A", 4, |_, _| Some("v".into())).unwrap(), "vx/v");
        assert_eq!(substitute("${A}x/$A", 3, |_, _| Some("v".into())), None);
    }

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("é\x1b[2J\r\u{9b}\n\t"), "é\\u{1b}[2J\\r\\u{9b}\n\t");
        assert_eq!(table(&["A"], [vec!["x\ny\x07".into()]]), "A\nx y\\u{7}\n");
    }

    #[test]
    fn suggests_only_near_words() {
        assert_eq!(closest("resorces", ["run", "resources"]), Some("resources"));
        assert_eq!(closest("banana", ["run", "resources"]), None);
    }

    #[test]
    fn durations_keep_two_units() {
        assert_eq!([0, 182, 7200, 187_300].map(duration), ["0s", "3m 2s", "2h", "2d 4h"]);
    }
}
