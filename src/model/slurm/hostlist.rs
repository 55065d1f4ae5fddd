//! Slurm's short form for a list of nodes, such as `gpu[01-03,7],big`.

/// A list that a cluster sends may claim any length.
const MOST_NAMES: usize = 20_000;

/// The names, in the list's order. Empty if it is no such list.
pub fn expand(list: &str) -> Vec<String> {
    try_expand(list).unwrap_or_default()
}

fn try_expand(list: &str) -> Option<Vec<String>> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.,[]".contains(c);
    if list.is_empty() || !list.chars().all(is_allowed) {
        return None;
    }
    let (mut all, mut in_brackets) = (Vec::new(), false);
    let ends_entry = |c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    };
    for entry in list.split(ends_entry) {
        let (mut names, mut rest) = (vec![String::new()], entry);
        while let Some((before, after)) = rest.split_once('[') {
            let ranges;
            (ranges, rest) = after.split_once(']')?;
            let numbers = numbers(ranges, MOST_NAMES / names.len())?;
            let each = |name| numbers.iter().map(move |number| format!("{name}{before}{number}"));
            names = names.iter().flat_map(each).collect();
        }
        all.extend(names.into_iter().map(|name| name + rest));
        if all.len() > MOST_NAMES {
            return None;
        }
    }
    Some(all)
}

/// `08-10,3` gives 08, 09, 10 and 3, unless those are more than `most`.
fn numbers(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, span) = (first.len(), first.parse::<u64>().ok()?..=last.parse().ok()?);
        if span.is_empty() || width > 20 {
            return None;
        }
        all.extend(span.take(most + 1).map(|number| format!("{number:0width$}")));
        if all.len() > most {
            return None;
        }
    }
    Some(all)
}

#[test]
fn lists_become_names() {
    for (list, names) in [
        ("a1", "a1"),
        ("gpu[08-10,3],big", "gpu08 gpu09 gpu10 gpu3 big"),
        ("r[1-2]n[1,5]-ib", "r1n1-ib r1n5-ib r2n1-ib r2n5-ib"),
        ("", ""),
        ("(null)", ""),
        ("None assigned", ""),
        ("a[1-", ""),
        ("a[2-1]b[1]", ""),
        ("a[0-99999999999]", ""),
        ("a[1-999][1-999]", ""),
    ] {
        assert_eq!(expand(list).join(" "), names, "{list}");
    }
}
