//! Reads one job's JSON or CSV file into named values. Of a file with many rows, the last counts.

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::Value;
use crate::base::error::{Context, Error, Result};
use crate::base::text;

/// The most values of one file, and of all the files of a table.
pub const MAX_KEYS: usize = 1000;
/// Each nested key repeats the names above it, so this bounds both memory and recursion.
const MAX_KEY_BYTES: usize = 500;
/// The key of JSON that is not an object, such as a lone number.
const UNNAMED: &str = "value";

pub type Values = IndexMap<String, Value>;

/// `name` is the file's. Without a known extension, the text decides what it is.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Values> {
    let text = text::decode(bytes, name)?;
    let Some(first_line) = text.trim_start().lines().next() else {
        return Err(Error::new("it is empty"));
    };
    let is_json = match name.to_lowercase().rsplit_once('.') {
        Some((_, "json" | "jsonl" | "ndjson")) => true,
        Some((_, "csv" | "tsv")) => false,
        _ => first_line.starts_with(['{', '[']) || first_line.trim().parse::<f64>().is_ok(),
    };
    if is_json { json(&text) } else { csv(&text) }
}

fn json(text: &str) -> Result<Values> {
    // Python writes these three words, which JSON lacks.
    let text = outside_strings(text, |part| {
        let part = part.replace("NaN", "\"NaN\"").replace("Infinity", "\"Infinity\"");
        part.replace("-\"Infinity", "\"-Infinity")
    });
    let (mut rows, mut last) = (serde_json::Deserializer::from_str(&text).into_iter(), None);
    loop {
        let rest = &text[rows.byte_offset()..];
        match rows.next() {
            None => break,
            Some(Ok(row)) => last = Some(row),
            // A job that runs, or was killed, may have written half of its last line.
            Some(Err(_)) if last.is_some() && is_unfinished_line(rest) => break,
            Some(Err(cause)) => {
                return Err(Error::new(format!("line {} is not valid JSON", cause.line())));
            }
        }
    }
    let mut last: &RawValue = last.ok_or_else(|| Error::new("it is empty"))?;
    // A list of objects is rows too.
    if let Ok(list) = serde_json::from_str::<Vec<&RawValue>>(last.get()) {
        last = list.last().copied().filter(|row| row.get().starts_with('{')).unwrap_or(last);
    }
    let mut values = Values::new();
    flatten(None, last, &mut values)?;
    Ok(values)
}

/// Whether `rest`, which follows a row, is one more line with no end.
fn is_unfinished_line(rest: &str) -> bool {
    rest.trim_start_matches(' ').starts_with('\n') && !rest.trim_start().contains('\n')
}

/// Rewrites the parts of JSON text that are between its strings.
fn outside_strings(json: &str, rewrite: impl Fn(&str) -> String) -> String {
    let (mut out, mut rest) = (String::with_capacity(json.len()), json);
    while let Some(start) = rest.find('"') {
        let (bytes, mut end) = (rest.as_bytes(), start + 1);
        while end < bytes.len() && bytes[end] != b'"' {
            end += if bytes[end] == b'\\' { 2 } else { 1 };
        }
        let end = (end + 1).min(bytes.len());
        out += &rewrite(&rest[..start]);
        out += &rest[start..end];
        rest = &rest[end..];
    }
    out + &rewrite(rest)
}

fn flatten(key: Option<&str>, json: &RawValue, values: &mut Values) -> Result<()> {
    let invalid = |_| Error::new("it has a string that is not valid Unicode");
    let value = match json.get().as_bytes().first() {
        Some(b'{') => {
            let fields: IndexMap<String, &RawValue> =
                serde_json::from_str(json.get()).map_err(invalid)?;
            return fields.into_iter().try_for_each(|(name, field)| {
                let name = key.map(|key| format!("{key}.{name}")).unwrap_or(name);
                check_length(&name).and_then(|()| flatten(Some(&name), field, values))
            });
        }
        // A column for each item of a loss curve would drown the rest.
        Some(b'[') => {
            Value::string(&outside_strings(json.get(), |part| part.split_whitespace().collect()))
        }
        Some(b'"') => Value::string(&serde_json::from_str::<String>(json.get()).map_err(invalid)?),
        _ => Value(json.to_owned()),
    };
    insert(values, key.unwrap_or(UNNAMED), value)
}

fn csv(text: &str) -> Result<Values> {
    let first_line = text.trim_start_matches('\n').lines().next().unwrap_or_default();
    let has_tabs = first_line.contains('\t') && !first_line.contains(',');
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(if has_tabs { b'\t' } else { b',' })
        .flexible(true)
        .from_reader(text.as_bytes());
    let header = reader.headers().context("it is not valid CSV")?.clone();
    let (mut before, mut last) = (None, None);
    for row in reader.records() {
        let row = row.context("it is not valid CSV")?;
        if row.len() > 1 || !row.as_slice().trim().is_empty() {
            before = last.replace(row);
        }
    }
    // As with JSON, the last line may be half written.
    let is_cut = !text.ends_with('\n') && last.as_ref().is_some_and(|row| row.len() < header.len());
    let row = before.filter(|_| is_cut).or(last);
    let row = row.ok_or_else(|| Error::new("it is neither JSON nor a CSV header with a row"))?;
    if row.len() != header.len() {
        let fields = text::count(row.len(), "field");
        return Err(Error::new(format!(
            "its last row has {fields}, and its header {}",
            header.len()
        )));
    }
    let mut values = Values::new();
    // pandas writes its index under no name.
    for (key, field) in header.iter().map(str::trim).zip(&row).filter(|(key, _)| !key.is_empty()) {
        check_length(key)?;
        insert(&mut values, key, Value::of_field(field.trim()))?;
    }
    Ok(values)
}

fn check_length(key: &str) -> Result<()> {
    if key.len() > MAX_KEY_BYTES {
        return Err(Error::new(format!("it has a key past the limit of {MAX_KEY_BYTES} bytes")));
    }
    Ok(())
}

/// A key that is taken gets a number, so that no value is lost.
fn insert(values: &mut Values, key: &str, value: Value) -> Result<()> {
    if values.len() == MAX_KEYS {
        return Err(Error::new(format!("it has more than the limit of {MAX_KEYS} values")));
    }
    let (mut free, mut number) = (key.to_string(), 1);
    while values.contains_key(&free) {
        number += 1;
        free = format!("{key}#{number}");
    }
    values.insert(free, value);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, bytes: impl AsRef<[u8]>) -> String {
        let values = parse(name, bytes.as_ref());
        values.map_or_else(|error| error.message, |own| serde_json::to_string(&own).unwrap())
    }

    #[test]
    fn json_is_read_as_python_writes_it() {
        for (text, expected) in [
            (
                r#"{"a": {"b": 1e-05, "c": {"d": true}}, "e": null}"#,
                r#"{"a.b":1e-05,"a.c.d":true,"e":null}"#,
            ),
            (
                r#"{"a": NaN, "b": -Infinity, "c": Infinity}"#,
                r#"{"a":"NaN","b":"-Infinity","c":"Infinity"}"#,
            ),
            (r#"{"NaN": "a \" NaN é\\", "b": NaN}"#, r#"{"NaN":"a \" NaN é\\","b":"NaN"}"#),
            (
                r#"{"seed": 123456789012345678901234567890}"#,
                r#"{"seed":123456789012345678901234567890}"#,
            ),
            ("{\n \"a\": [\n  1,\n  \"x y\"\n ]\n}\n", r#"{"a":"[1,\"x y\"]"}"#),
            (r#"{"a.b": 1, "a": {"b": 2}}"#, r#"{"a.b":1,"a.b#2":2}"#),
            ("{\"step\": 1, \"a\": 0}\n{\"step\": 2}\n\n", r#"{"step":2}"#),
            ("{\"step\": 1}\n{\"step\": 2, \"lo", r#"{"step":1}"#),
            ("{\"step\": 1}\n{\"step\": Na", r#"{"step":1}"#),
            (r#"[{"step": 1}, {"step": 2}]"#, r#"{"step":2}"#),
            ("[1, 2]", r#"{"value":"[1,2]"}"#),
            ("0.5\n0.25\n", r#"{"value":0.25}"#),
            ("{\"step\": 1}\noops\n{\"step\": 3}\n", "line 2 is not valid JSON"),
            ("{\"step\": 1} oops", "line 1 is not valid JSON"),
            ("{\n\"a\": 1,\n", "line 3 is not valid JSON"),
            ("{'a': 1}", "line 1 is not valid JSON"),
            ("{\"a\": \"\\", "line 1 is not valid JSON"),
            (r#"{"a": "\ud800"}"#, "it has a string that is not valid Unicode"),
            (" \n", "it is empty"),
        ] {
            assert_eq!([read("m.json", text), read("m", text)], [expected; 2], "{text}");
        }
    }

    #[test]
    fn csv_gives_its_last_row() {
        for (text, expected) in [
            ("step, loss\n1, 0.5\n2, -2.5e-3\n\n \n", r#"{"step":2,"loss":-2.5e-3}"#),
            (
                "a,b,c,d,e\nnan,-inf,,007,\"x,\ny\"",
                r#"{"a":"NaN","b":"-Infinity","c":null,"d":"007","e":"x,\ny"}"#,
            ),
            (",a,a\n0,1,2\n", r#"{"a":1,"a#2":2}"#),
            ("a\tb\n1\t2,5\n", r#"{"a":1,"b":"2,5"}"#),
            ("a,b\n1,2\n3", r#"{"a":1,"b":2}"#),
            ("a,b\n1,2\n3\n", "its last row has 1 field, and its header 2"),
            ("a,b\n1,2,3", "its last row has 3 fields, and its header 2"),
            ("a,b\n", "it is neither JSON nor a CSV header with a row"),
        ] {
            assert_eq!([read("m.CSV", text), read("m", text)], [expected; 2], "{text}");
        }
        assert_eq!(read("m.csv", "[s],1\n2,3\n"), r#"{"[s]":2,"1":3}"#);
        assert_eq!(read("m.json", "a,b\n1,2\n"), "line 1 is not valid JSON");
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        for text in ["\u{feff}é\r\n1\r\n", "\u{feff}{\"é\":\r\n1}\r\n"] {
            let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            assert_eq!([read("m", text), read("m", utf16)], [r#"{"é":1}"#; 2]);
        }
        assert_eq!(read("m.pt", b"PK\x03\x04\0"), "m.pt:1: this is not UTF-8 text");
    }

    #[test]
    fn a_file_past_a_limit_is_refused() {
        let wide = |keys| format!("{}\n{}\n", text::list(0..keys), text::list(0..keys));
        assert_eq!(parse("m.csv", wide(MAX_KEYS).as_bytes()).unwrap().len(), MAX_KEYS);
        assert_eq!(read("m.csv", wide(MAX_KEYS + 1)), "it has more than the limit of 1000 values");
        let deep = format!("{}1{}", "{\"\":".repeat(5000), "}".repeat(5000));
        assert_eq!(read("m", deep), "it has a key past the limit of 500 bytes");
    }
}
