//! The results of many jobs side by side: the columns, the order, and CSV for a spreadsheet.

use std::cmp::Ordering;

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};

use super::Values;
use super::value::Value;
use crate::base::error::{Context, Error, Result};
use crate::base::text;
use crate::model::state::ManagedState;

const KEYS_LISTED: usize = 100;

/// One job's results.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "ResultRow"))]
pub struct Row {
    pub job_id: u32,
    pub job_name: String,
    pub status: ManagedState,
    /// Secret values are masked.
    pub parameters: IndexMap<String, String>,
    /// Each is a number, a string, a boolean or null. Nested keys are joined by dots.
    #[cfg_attr(test, schemars(with = "IndexMap<String, serde_json::Value>"))]
    pub values: Values,
    /// Why its file gave no values.
    pub error: Option<String>,
}

enum Column {
    Id,
    Parameter(String),
    Status,
    Value(String),
}

/// The columns that some rows need, by their titles.
pub struct Table(IndexMap<String, Column>);

impl Column {
    fn cell(&self, row: &Row) -> Option<String> {
        match self {
            Self::Id => Some(row.job_id.to_string()),
            Self::Parameter(name) => row.parameters.get(name).cloned(),
            Self::Status => Some(row.status.to_string()),
            Self::Value(key) => row.values.get(key)?.text(),
        }
    }

    /// Such as the commit 1234e56, or 007. A spreadsheet would read a number, even in quotes, and change it.
    fn only_looks_like_number(&self, row: &Row, cell: &str) -> bool {
        let is_text = match self {
            Self::Value(key) => row.values.get(key).is_some_and(Value::is_string),
            // It has no type, and is mostly a number.
            Self::Parameter(_) => {
                matches!(cell.as_bytes(), [b'0', b'0'..=b'9', ..])
                    || cell.parse().is_ok_and(f64::is_infinite)
            }
            _ => false,
        };
        let is_changed = |number: f64| number.to_string() != cell;
        is_text && cell.contains(|c: char| c.is_ascii_digit()) && cell.parse().is_ok_and(is_changed)
    }
}

impl Table {
    /// A name that an earlier column has gets `parameters.` or `values.` before it.
    pub fn of(rows: &[Row]) -> Self {
        // The columns stay in place, however the rows are sorted.
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| row.job_id);
        let names: IndexSet<_> = rows.iter().flat_map(|row| row.parameters.keys()).collect();
        let keys: IndexSet<_> = rows.iter().flat_map(|row| row.values.keys()).collect();
        let mut columns = IndexMap::from([("ID".to_string(), Column::Id)]);
        for name in names {
            let prefix = if name == "ID" || name == "STATUS" { "parameters." } else { "" };
            columns.insert(format!("{prefix}{name}"), Column::Parameter(name.clone()));
        }
        columns.insert("STATUS".into(), Column::Status);
        for &key in &keys {
            let mut title = key.clone();
            while columns.contains_key(&title) || (title != *key && keys.contains(&title)) {
                title.insert_str(0, "values.");
            }
            columns.insert(title, Column::Value(key.clone()));
        }
        Self(columns)
    }

    pub fn titles(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn cells(&self, row: &Row) -> impl Iterator<Item = Option<String>> {
        self.0.values().map(|column| column.cell(row))
    }

    pub fn csv(&self, rows: &[Row]) -> Result<Vec<u8>> {
        let failed = "cannot write CSV";
        // Quotes keep a cell whole where a semicolon or a tab separates cells too.
        let mut writer =
            csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(vec![]);
        writer.write_record(self.titles().map(defuse)).context(failed)?;
        for row in rows {
            let cells = self.0.values().map(|column| match column.cell(row).unwrap_or_default() {
                cell if column.only_looks_like_number(row, &cell) => format!("'{cell}"),
                cell => defuse(&cell),
            });
            writer.write_record(cells).context(failed)?;
        }
        writer.into_inner().context(failed)
    }
}

/// Text that neither a spreadsheet takes for a formula, nor a terminal for a command.
fn defuse(cell: &str) -> String {
    let is_negative_number = cell.starts_with('-') && cell.parse::<f64>().is_ok();
    let is_formula =
        cell.starts_with(['\t', '\r']) || cell.trim_start().starts_with(['=', '+', '-', '@']);
    let mark = if is_formula && !is_negative_number { "'" } else { "" };
    format!("{mark}{}", text::printable(cell))
}

/// In the order of the variants, whichever way a sort goes.
#[derive(PartialEq, PartialOrd)]
enum SortKey {
    Number(f64),
    Text(String),
    NotANumber,
    Missing,
}

impl SortKey {
    fn of(cell: Option<String>) -> Self {
        let Some(text) = cell else { return Self::Missing };
        match text.parse::<f64>() {
            Ok(number) if number.is_nan() => Self::NotANumber,
            Ok(number) => Self::Number(number),
            Err(_) => Self::Text(text),
        }
    }
}

/// By the column with that title, or downwards if a `-` is before it. Equal rows keep their order.
pub fn sort(rows: Vec<Row>, key: &str) -> Result<Vec<Row>> {
    let table = Table::of(&rows);
    let (title, descending) = key.strip_prefix('-').map_or((key, false), |title| (title, true));
    let Some(column) = table.0.get(title) else {
        let near = text::did_you_mean(title, table.titles());
        let listed = text::list(table.titles().take(KEYS_LISTED));
        let keys = text::and_more(listed, table.0.len().saturating_sub(KEYS_LISTED) + 1);
        return Err(Error::usage(format!("there is no key `{title}` to sort by{near}"))
            .hint(format!("the keys are {keys}")));
    };
    let mut keyed: Vec<_> =
        rows.into_iter().map(|row| (SortKey::of(column.cell(&row)), row)).collect();
    keyed.sort_by(|(one, _), (other, _)| {
        let order = one.partial_cmp(other).unwrap_or(Ordering::Equal);
        let are_alike = std::mem::discriminant(one) == std::mem::discriminant(other);
        if descending && are_alike { order.reverse() } else { order }
    });
    Ok(keyed.into_iter().map(|(_, row)| row).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::results::parse;

    /// Each job's parameters and its file.
    fn rows(jobs: &[(&str, &str)]) -> Vec<Row> {
        let pair = |word: &str| word.split_once('=').map(|(a, b)| (a.into(), b.into()));
        let row = |(job_id, (parameters, file)): (u32, &(&str, &str))| Row {
            job_id,
            job_name: "grid".into(),
            status: ManagedState::Succeeded,
            parameters: parameters.split(' ').filter_map(pair).collect(),
            values: parse("m.json", file.as_bytes()).unwrap(),
            error: None,
        };
        (1..).zip(jobs).map(row).collect()
    }

    #[test]
    fn no_two_columns_have_one_title() {
        let rows = rows(&[
            ("LR=1 ID=a", r#"{"LR": 2, "STATUS": "ok", "lr": 3}"#),
            ("B=4", r#"{"values.LR": 5, "ID": 6}"#),
        ]);
        let table = Table::of(&rows);
        assert_eq!(
            text::list(table.titles()),
            "ID, LR, parameters.ID, B, STATUS, values.values.LR, values.STATUS, lr, values.LR, values.ID"
        );
        let line = |row| text::list(table.cells(row).map(|cell| cell.unwrap_or("-".into())));
        assert_eq!(line(&rows[0]), "1, 1, a, -, SUCCEEDED, 2, ok, 3, -, -");
        assert_eq!(line(&rows[1]), "2, -, -, 4, SUCCEEDED, -, -, -, 5, 6");
    }

    #[test]
    fn numbers_sort_as_numbers_and_what_is_missing_comes_last() {
        let jobs = [
            ("LR=0.1", "{}"),
            ("LR=1e-3", r#"{"a": NaN}"#),
            ("LR=10", r#"{"a": 10}"#),
            ("LR=9", r#"{"a": "high"}"#),
            ("", r#"{"a": 9}"#),
            ("", r#"{"a": -Infinity}"#),
            ("", r#"{"a": null}"#),
            ("", r#"{"a": "9.0"}"#),
        ];
        for (key, expected) in [
            ("a", [6, 5, 8, 3, 4, 2, 1, 7]),
            ("-a", [3, 5, 8, 6, 4, 2, 1, 7]),
            ("LR", [2, 1, 4, 3, 5, 6, 7, 8]),
            ("-ID", [8, 7, 6, 5, 4, 3, 2, 1]),
        ] {
            let sorted = sort(rows(&jobs), key).unwrap();
            assert_eq!(Vec::from_iter(sorted.iter().map(|row| row.job_id)), expected, "{key}");
        }
        assert_eq!(
            sort(rows(&jobs), "-lr").unwrap_err().to_string(),
            "there is no key `lr` to sort by; did you mean `LR`?\nhint: the keys are ID, LR, STATUS, a"
        );
    }

    #[test]
    fn text_stays_text_in_a_spreadsheet() {
        for (cell, expected) in [
            ("=1+1", "'=1+1"),
            ("+1", "'+1"),
            ("-1+1", "'-1+1"),
            ("@SUM(A1)", "'@SUM(A1)"),
            ("\tx", "'\tx"),
            ("\rx", "'\\rx"),
            (" \n=1", "' \n=1"),
            ("\x1b[2J", "\\u{1b}[2J"),
            ("-1.5e-3", "-1.5e-3"),
            ("-Infinity", "-Infinity"),
            ("a=b", "a=b"),
        ] {
            assert_eq!(defuse(cell), expected);
        }
        let rows = rows(&[("A==B1", r#"{"=k": -2, "t": "x\";=1"}"#), ("", "{}")]);
        assert_eq!(
            String::from_utf8(Table::of(&rows).csv(&rows).unwrap()).unwrap(),
            r#""ID","A","STATUS","'=k","t"
1,"'=B1","SUCCEEDED",-2,"x"";=1"
2,"","SUCCEEDED","",""
"#
        );
        let file = r#"{"a": "1234e56", "b": "1.10", "c": 1.10, "d": "12", "e": NaN}"#;
        let rows = self::rows(&[("A=007 B=1e-3 C=12e345 D=0.10", file)]);
        assert_eq!(
            String::from_utf8(Table::of(&rows).csv(&rows).unwrap()).unwrap().lines().nth(1),
            Some(r#"1,"'007",1e-3,"'12e345",0.10,"SUCCEEDED","'1234e56","'1.10",1.10,12,NaN"#)
        );
    }
}
