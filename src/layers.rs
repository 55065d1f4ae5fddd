//! Holds the imports to the table of layers in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex_lite::Regex;

/// Layers whose modules are checked one by one for circles. Any other layer is a single module.
const DIVIDED: [&str; 4] = ["base", "model", "ssh", "work"];

/// From the top.
fn layers() -> Vec<&'static str> {
    let table = include_str!("../docs/architecture.md").split("## Layers").nth(1).unwrap();
    let rows = table.split("\n#").next().unwrap().lines();
    rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect()
}

fn may_import(from: &str, to: &str) -> bool {
    let depth = |layer| layers().iter().position(|own| *own == layer).expect(layer);
    match from {
        _ if from == to => true,
        "api" => ["model", "base"].contains(&to),
        "cli" => to != "work",
        _ => depth(from) < depth(to),
    }
}

/// The paths from the crate's root that a module's text names, cut to a layer or a module of one.
fn imports(module: &[&str], text: &str) -> BTreeSet<String> {
    let path = Regex::new(r"\b(crate::|(?:super::)+)([\w:]*)(?:\{([^;]*)\};)?").unwrap();
    // A module of tests comes last, and its `super` is the file's own module.
    let tests_from = text.find("\nmod tests {").unwrap_or(text.len());
    let mut found = BTreeSet::new();
    for parts in path.captures_iter(text) {
        let in_tests = usize::from(parts.get(0).unwrap().start() > tests_from);
        let start = match parts[1].matches("super").count() {
            0 => &[],
            steps => &module[..module.len() + in_tests - steps],
        };
        for item in parts
            .get(3)
            .map_or("", |list| list.as_str())
            .trim_end_matches([',', ' ', '\n'])
            .split(',')
        {
            let rest = format!("{}{}", &parts[2], item.trim());
            let names = start.iter().copied().chain(rest.split("::"));
            found.insert(unit(&names.filter(|name| !name.is_empty()).collect::<Vec<_>>()));
        }
    }
    found.remove("");
    found
}

fn unit(path: &[&str]) -> String {
    let is_divided = path.first().is_some_and(|layer| DIVIDED.contains(layer));
    path[..path.len().min(1 + usize::from(is_divided))].join("::")
}

fn graph() -> BTreeMap<String, BTreeSet<String>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut graph = BTreeMap::<_, BTreeSet<_>>::new();
    for file in ignore::Walk::new(&root).map(|entry| entry.unwrap().into_path()) {
        let name = file.strip_prefix(&root).unwrap().to_str().unwrap();
        let Some(name) = name.strip_suffix(".rs").filter(|name| name.contains('/')) else {
            continue;
        };
        // A file of tests may show its results through a higher layer.
        if !name.ends_with("/tests") {
            let module: Vec<_> = name.trim_end_matches("/mod").split('/').collect();
            let text = std::fs::read_to_string(&file).unwrap();
            let others = imports(&module, &text).into_iter().filter(|to| *to != unit(&module));
            graph.entry(unit(&module)).or_default().extend(others);
        }
    }
    graph
}

#[test]
fn imports_point_down() {
    let (graph, layer) = (graph(), |unit: &str| unit.split("::").next().unwrap().to_string());
    let folders: BTreeSet<_> = graph.keys().map(|unit| layer(unit)).collect();
    assert_eq!(folders, layers().into_iter().map(String::from).collect());
    for (from, targets) in &graph {
        for to in targets {
            assert!(may_import(&layer(from), &layer(to)), "{from} imports {to}");
        }
    }
}

#[test]
fn no_modules_form_a_circle() {
    let mut left = graph();
    let is_leaf = |targets: &BTreeSet<String>, left: &BTreeMap<_, _>| {
        targets.iter().all(|to| !left.contains_key(to))
    };
    while let Some((leaf, _)) = left.iter().find(|(_, targets)| is_leaf(targets, &left)) {
        left.remove(&leaf.clone());
    }
    assert!(left.is_empty(), "there is a circle among {:?}", left.keys());
}

#[test]
fn every_form_of_import_is_seen() {
    let text = "use crate::{api, store::Store};\nuse crate::base::{\n  paths,\n  timing,\n};\n\
                use super::super::files::Tree;\nfn f() { crate::cli::main() }";
    assert_eq!(
        Vec::from_iter(imports(&["work", "managed", "poll"], text)),
        ["api", "base::paths", "base::timing", "cli", "store", "work::files"]
    );
}
