//! Managed jobs in the database.

use rusqlite::{params, params_from_iter};
use serde::{Deserialize, Serialize};

use super::{LaunchRecord, ManagedState, RunRecord, Store};
use crate::error::{Context, Result};

/// Which runs are meant. Each part that is set narrows the choice.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunFilter {
    /// Ranges of ids.
    pub ids: Vec<(u32, u32)>,
    /// Globs.
    pub names: Vec<String>,
    /// Part of a name or label in any letter case, or an id, or a range of ids.
    pub search: Option<String>,
    pub states: Vec<ManagedState>,
    pub unfinished: bool,
    pub site: Option<String>,
    pub after: Option<i64>,
    pub before: Option<i64>,
    /// Only the newest so many launches.
    pub launches: Option<u32>,
    /// Only the first so many jobs.
    pub jobs: Option<u32>,
}

impl RunFilter {
    pub fn launch(record: &LaunchRecord) -> Self {
        Self { ids: vec![(record.id, record.id + record.jobs - 1)], ..Self::default() }
    }

    fn sql(&self) -> (String, Vec<String>) {
        let any =
            |parts: Vec<String>| (!parts.is_empty()).then(|| format!("({})", parts.join(" OR ")));
        let ids = self.ids.iter().map(|(first, last)| format!("job BETWEEN {first} AND {last}"));
        let names = (1..=self.names.len()).map(|n| format!("name GLOB ?{n}"));
        let search = self.search.as_ref().map(|words| {
            let (first, last) = words.split_once('-').unwrap_or((words, words));
            let (first, last) =
                first.parse::<u32>().ok().zip(last.parse::<u32>().ok()).unwrap_or((0, 0));
            let shown = "concat_ws(' ', name, record ->> 'label', record ->> 'task_name')";
            let number = self.names.len() + self.site.iter().len() + 1;
            format!("(job BETWEEN {first} AND {last} OR instr(lower({shown}), lower(?{number})))")
        });
        let parts = [
            search,
            any(ids.chain(names).collect()),
            any(self.states.iter().map(|state| format!("state = '{state}'")).collect()),
            self.unfinished.then(|| "done = 0".into()),
            self.site.as_ref().map(|_| format!("site = ?{}", self.names.len() + 1)),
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
        let globs = self.names.iter().map(|name| name.replace('[', "[[]"));
        (
            all + &newest.unwrap_or_default() + &first.unwrap_or_default(),
            globs.chain(self.site.clone()).chain(self.search.clone()).collect(),
        )
    }
}

/// How many runs of a launch are in one state on one site, and when the last of them ended.
pub struct Tally {
    pub launch: u32,
    pub state: ManagedState,
    pub count: u32,
    pub recoveries: u32,
    pub ended_at: Option<i64>,
    pub site: String,
}

impl Store {
    /// The first of `count` fresh ids.
    pub fn reserve_ids(&self, count: u32) -> Result<u32> {
        self.with(|db| {
            db.query_row("UPDATE last_job SET id = id + ?1 RETURNING id - ?1 + 1", [count], |row| {
                row.get(0)
            })
        })
    }

    pub fn save_launch(&self, launch: &LaunchRecord) -> Result<()> {
        let json = serde_json::to_string(launch).context("cannot encode a launch")?;
        self.with(|db| {
            db.execute(
                "REPLACE INTO launches VALUES (?, ?, ?)",
                params![launch.id, launch.token, json],
            )
            .map(drop)
        })
    }

    pub fn launch(&self, id: u32) -> Result<LaunchRecord> {
        let found = self.records("SELECT record FROM launches WHERE id = ?", [id])?.pop();
        found.ok_or_else(|| {
            crate::error::Error::new(format!("job {id} was removed with `tow clean`"))
        })
    }

    pub fn launch_with_token(&self, token: &str) -> Result<Option<LaunchRecord>> {
        Ok(self.records("SELECT record FROM launches WHERE token = ?", [token])?.pop())
    }

    /// The tokens of the launches that have all their runs, none of them with these details.
    pub fn whole_launches(&self, details: &str) -> Result<Vec<String>> {
        let query = "SELECT token FROM launches JOIN runs ON launch = id GROUP BY id \
            HAVING count(DISTINCT job) = launches.record ->> 'jobs' AND NOT max(runs.record ->> 'details' IS ?)";
        self.with(|db| db.prepare(query)?.query_map([details], |row| row.get(0))?.collect())
    }

    /// Forgets a launch's runs on one site, and the launch once it has none.
    pub fn remove_launch(&self, id: u32, site: &str) -> Result<()> {
        self.with(|db| {
            db.execute("DELETE FROM runs WHERE launch = ? AND site = ?", params![id, site])?;
            db.execute("DELETE FROM launches WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM runs WHERE launch = ?1)", [id]).map(drop)
        })
    }

    /// With `intent`, the change survives a power cut. A request to cancel is never overwritten.
    pub fn save_runs<'a>(
        &self,
        runs: impl IntoIterator<Item = &'a RunRecord>,
        intent: bool,
    ) -> Result<()> {
        let upsert = "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, 0, ?11) ON CONFLICT (job, task) \
            DO UPDATE SET site = ?5, state = ?6, done = ?7, ended = ?9, recoveries = ?10, cancel = cancel AND NOT ?7, record = ?11";
        self.durably(intent, |db| {
            let transaction = db.transaction()?;
            for run in runs {
                let json = serde_json::to_string(run).unwrap_or_default();
                transaction.prepare_cached(upsert)?.execute(params![
                    run.job,
                    run.task,
                    run.launch,
                    run.name,
                    run.site,
                    run.state.to_string(),
                    run.state.is_final(),
                    run.submitted_at,
                    run.ended_at,
                    run.recoveries,
                    json
                ])?;
            }
            transaction.commit()
        })
    }

    /// Oldest first.
    pub fn runs(&self, filter: &RunFilter) -> Result<Vec<RunRecord>> {
        let (condition, values) = filter.sql();
        self.records(
            &format!("SELECT record FROM runs WHERE {condition} ORDER BY job, task"),
            params_from_iter(values),
        )
    }

    /// The same, with only the first run of each sweep.
    pub fn runs_in_brief(&self, filter: &RunFilter) -> Result<Vec<RunRecord>> {
        let (condition, values) = filter.sql();
        let firsts = format!("SELECT min(job) FROM runs WHERE {condition} GROUP BY launch");
        self.records(
            &format!("SELECT record FROM runs WHERE job IN ({firsts}) ORDER BY job, task"),
            params_from_iter(values),
        )
    }

    pub fn tally(&self, filter: &RunFilter) -> Result<Vec<Tally>> {
        let (condition, values) = filter.sql();
        let query = format!(
            "SELECT launch, state, count(*), sum(recoveries), max(ended), site FROM runs WHERE {condition} GROUP BY launch, state, site"
        );
        let tally = |row: &rusqlite::Row<'_>| {
            let state = row.get::<_, String>(1)?.parse().unwrap_or_default();
            Ok(Tally {
                launch: row.get(0)?,
                state,
                count: row.get(2)?,
                recoveries: row.get(3)?,
                ended_at: row.get(4)?,
                site: row.get(5)?,
            })
        };
        self.with(|db| db.prepare(&query)?.query_map(params_from_iter(values), tally)?.collect())
    }

    /// The sites that have unfinished runs among these.
    pub fn busy_sites(&self, filter: &RunFilter) -> Result<Vec<String>> {
        let (condition, values) = filter.sql();
        let query = format!("SELECT DISTINCT site FROM runs WHERE done = 0 AND {condition}");
        self.with(|db| {
            db.prepare(&query)?.query_map(params_from_iter(values), |row| row.get(0))?.collect()
        })
    }

    /// How many runs have no place in Slurm yet.
    pub fn held_back(&self) -> Result<u32> {
        self.with(|db| {
            db.query_row(
                "SELECT count(*) FROM runs WHERE done = 0 AND record ->> 'slot' IS NULL",
                [],
                |row| row.get(0),
            )
        })
    }

    pub fn ask_to_cancel(&self, runs: &[RunRecord]) -> Result<()> {
        self.durably(true, |db| {
            let transaction = db.transaction()?;
            for run in runs {
                transaction
                    .prepare_cached(
                        "UPDATE runs SET cancel = 1 WHERE job = ? AND task = ? AND done = 0",
                    )?
                    .execute([run.job, run.task])?;
            }
            transaction.commit()
        })
    }

    /// The job and task of each run that is to be cancelled.
    pub fn to_cancel(&self) -> Result<std::collections::HashSet<(u32, u32)>> {
        self.with(|db| {
            db.prepare_cached("SELECT job, task FROM runs WHERE done = 0 AND cancel")?
                .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
                .collect()
        })
    }
}
