//! Choosing managed jobs, as SQL.

use super::{LaunchRecord, SiteKey};
use crate::model::filter::{RunFilter, RunKind};

impl RunFilter {
    pub fn launch(record: &LaunchRecord) -> Self {
        Self { ids: vec![(record.id, record.id + record.jobs - 1)], ..Self::default() }
    }

    pub fn job(id: u32) -> Self {
        Self { ids: vec![(id, id)], ..Self::default() }
    }

    pub fn on(self, site: &SiteKey) -> Self {
        Self { site: Some(site.name.clone()), sites_file: Some(site.file.clone()), ..self }
    }

    pub fn of_kinds(self, kinds: &'static [RunKind]) -> Self {
        Self { kinds, ..self }
    }

    pub fn unfinished(self) -> Self {
        Self { unfinished: true, ..self }
    }

    /// The same choice among `ids`, which are in order and already within its limits.
    pub fn narrowed_to(&self, ids: &[u32]) -> Self {
        Self {
            span: Some((ids[0], ids[ids.len() - 1])),
            launches: None,
            jobs: None,
            ..self.clone()
        }
    }

    pub(super) fn sql(&self) -> (String, Vec<String>) {
        let mut values = Vec::new();
        let mut bind = |value: String| {
            values.push(value);
            format!("?{}", values.len())
        };
        let any =
            |parts: Vec<String>| (!parts.is_empty()).then(|| format!("({})", parts.join(" OR ")));
        let between = |(first, last): &(u32, u32)| format!("job BETWEEN {first} AND {last}");
        let names =
            self.names.iter().map(|name| format!("name GLOB {}", bind(name.replace('[', "[[]"))));
        let named = any(self.ids.iter().map(between).chain(names).collect());
        let words = self.search.iter().flat_map(|words| words.split_whitespace());
        let search = Vec::from_iter(words.map(|word| matches_word(word, &bind(word.into()))));
        let search = (!search.is_empty()).then(|| search.join(" AND "));
        let kinds = Vec::from_iter(self.kinds.iter().map(|kind| (*kind as u8).to_string()));
        let parts = [
            // First, since SQLite searches by the first range that it meets.
            self.span.as_ref().map(between),
            search,
            named,
            any(self.states.iter().map(|state| format!("state = '{state}'")).collect()),
            (!kinds.is_empty()).then(|| format!("kind IN ({})", kinds.join(", "))),
            self.launch.map(|id| format!("launch = {id}")),
            self.pool.clone().map(|home| {
                format!(
                    "launch IN (SELECT id FROM launches WHERE record ->> '$.pool.home' = {})",
                    bind(home)
                )
            }),
            self.is_in_doubt.then(|| "NOT held AND record ->> '$.slot.id' IS NULL".into()),
            self.is_leaving.then(|| "record ->> 'leaving'".into()),
            self.unfinished.then(|| "done = 0".into()),
            self.due.then(|| "done = 0 AND held AND NOT cancel".into()),
            self.site.clone().map(|name| format!("site = {}", bind(name))),
            self.sites_file
                .as_ref()
                .map(|file| format!("sites_file = {}", bind(file.display().to_string()))),
            self.after.map(|at| format!("submitted >= {at}")),
            self.before.map(|at| format!("submitted < {at}")),
        ];
        let all = parts.into_iter().flatten().chain(["1".into()]).collect::<Vec<_>>().join(" AND ");
        let newest = self.launches.map(|limit| format!(" AND launch IN (SELECT DISTINCT launch FROM runs WHERE {all} ORDER BY launch DESC LIMIT {limit})"));
        let first = self.jobs.map(|limit| {
            format!(
                " AND job IN (SELECT DISTINCT job FROM runs WHERE {all} ORDER BY job LIMIT {limit})"
            )
        });
        (all + &newest.unwrap_or_default() + &first.unwrap_or_default(), values)
    }
}

/// Whether a run matches one word of a search, whose placeholder is `bound`.
fn matches_word(word: &str, bound: &str) -> String {
    let shown = "lower(concat_ws(' ', '', name, record ->> 'label', record ->> 'task_name', ''))";
    if word.contains('=') {
        // `LR=` is any value, and `LR=1` is not `LR=10`.
        let end = if word.ends_with('=') { "''" } else { "' '" };
        let has = |text: &str| format!("instr({text}, lower(' ' || {bound} || {end}))");
        let parameter = has("lower(concat(' ', value ->> 0, '=', value ->> 1, ' '))");
        let in_parameters =
            format!("SELECT 1 FROM json_each(record, '$.parameters') WHERE {parameter}");
        return format!("({} OR EXISTS ({in_parameters}))", has(shown));
    }
    let (first, last) = word.split_once('-').unwrap_or((word, word));
    let (first, last): (u32, u32) = first.parse().ok().zip(last.parse().ok()).unwrap_or((0, 0));
    format!("(job BETWEEN {first} AND {last} OR instr({shown}, lower({bound})))")
}
