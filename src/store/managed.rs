//! Managed jobs in the database.

use std::borrow::Borrow;
use std::collections::BTreeSet;

use rusqlite::{params, params_from_iter};

use super::{LaunchRecord, RunRecord, SiteKey, Store, json};
use crate::base::error::{Error, Kind, Result};
use crate::model::filter::RunFilter;
use crate::model::state::ManagedState;

/// How many jobs are read at once. A sweep may have 100,000, at over 1 kB each.
const PAGE: usize = 2000;

/// How many runs of a launch are in one state on one site, and when the last of them ended.
pub struct Tally {
    pub launch: u32,
    pub state: ManagedState,
    pub count: u32,
    pub recoveries: u32,
    pub ended_at: Option<i64>,
    pub site: String,
}

/// The error for a managed job that was there a moment ago.
pub fn removed_job(id: u32) -> Error {
    Error::new(format!("job {id} was removed with `tow clean`")).kind(Kind::NoSuchJob)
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
        self.with(|db| {
            db.execute(
                "REPLACE INTO launches VALUES (?, ?, ?)",
                params![launch.id, launch.token, json(launch)?],
            )
            .map(drop)
        })
    }

    pub fn launch(&self, id: u32) -> Result<LaunchRecord> {
        let found = self.records("SELECT record FROM launches WHERE id = ?", [id])?.pop();
        found.ok_or_else(|| removed_job(id))
    }

    pub fn launch_with_token(&self, token: &str) -> Result<Option<LaunchRecord>> {
        Ok(self.records("SELECT record FROM launches WHERE token = ?", [token])?.pop())
    }

    pub fn all_launches(&self) -> Result<Vec<LaunchRecord>> {
        self.records("SELECT record FROM launches", [])
    }

    /// Each launch's id, and its `dir_name`.
    pub fn launch_directories(&self) -> Result<Vec<(u32, String)>> {
        let query = "SELECT id, (record ->> 'first') || '-' || token FROM launches";
        self.with(|db| {
            db.prepare(query)?.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
        })
    }

    /// The tokens of the launches that have all their runs, none of them `found_unsubmitted`, nor one that
    /// another computer may yet have moved. A sweep's workers on one site are never added to.
    pub fn whole_launches(&self) -> Result<Vec<String>> {
        let query = "SELECT token FROM launches JOIN runs ON launch = id GROUP BY id \
            HAVING count(DISTINCT job) = launches.record ->> 'jobs' AND NOT max(runs.record ->> 'found_unsubmitted' IS 1) \
            AND NOT max(runs.record ->> 'is_foreign' IS 1 AND runs.record ->> 'started_at' IS NULL) \
            UNION SELECT token FROM launches WHERE record -> 'cleaned' IS NOT NULL \
            OR (record ->> '$.pool.version' IS NOT NULL AND record ->> '$.pool.name' IS NULL AND json_array_length(record, '$.targets') = 1)";
        self.with(|db| db.prepare(query)?.query_map([], |row| row.get(0))?.collect())
    }

    /// Forgets a launch's runs on one site. The launch stays while any site has its files, even one that all its jobs have left.
    pub fn remove_launch(&self, id: u32, site: &str) -> Result<()> {
        let mut launch = self.launch(id)?;
        for run in self.each_run(&RunFilter::launch(&launch))? {
            let run = run?;
            for used in run.tried.into_iter().chain([run.site]) {
                launch.cleaned.entry(used).or_default();
            }
        }
        launch.cleaned.insert(site.into(), true);
        self.save_launch(&launch)?;
        let is_cleaned = launch.cleaned.values().all(|gone| *gone);
        self.with(|db| {
            db.execute("DELETE FROM runs WHERE launch = ? AND site = ?", params![id, site])?;
            db.execute("DELETE FROM launches WHERE id = ?1 AND ?2 AND NOT EXISTS (SELECT 1 FROM runs WHERE launch = ?1)", params![id, is_cleaned]).map(drop)
        })
    }

    /// With `intent`, the change survives a power cut. A request to cancel is never overwritten.
    pub fn save_runs(
        &self,
        runs: impl IntoIterator<Item = impl Borrow<RunRecord>>,
        intent: bool,
    ) -> Result<()> {
        let upsert = "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, 0, ?11, ?12, ?13, ?14) ON CONFLICT (job, task) \
            DO UPDATE SET site = ?5, state = ?6, done = ?7, ended = ?9, recoveries = ?10, cancel = cancel AND NOT ?7, record = ?11, \
            sites_file = ?12, held = ?13";
        self.durably(intent, |db| {
            let transaction = db.transaction()?;
            for run in runs {
                let run = run.borrow();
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
                    json(run)?,
                    run.sites_file.display().to_string(),
                    run.slot.is_none(),
                    run.kind() as u8,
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

    /// The run that `runs` would give first.
    pub fn first_run(&self, filter: &RunFilter) -> Result<Option<RunRecord>> {
        Ok(self.runs(&RunFilter { jobs: Some(1), ..filter.clone() })?.into_iter().next())
    }

    /// The runs of these jobs, which come in order, with one page in memory at a time.
    pub fn runs_with_ids(
        &self,
        ids: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = Result<Vec<RunRecord>>> {
        let query = "SELECT record FROM runs WHERE job IN (SELECT value FROM json_each(?)) ORDER BY job, task";
        let pages = Vec::from_iter(Vec::from_iter(ids).chunks(PAGE).map(|ids| format!("{ids:?}")));
        pages.into_iter().map(|ids| self.records(query, [ids]))
    }

    /// One column of the chosen runs, each value once.
    fn distinct<T: rusqlite::types::FromSql, C: FromIterator<T>>(
        &self,
        (column, table): (&str, &str),
        filter: &RunFilter,
    ) -> Result<C> {
        let (condition, values) = filter.sql();
        let query = format!("SELECT DISTINCT {column} FROM {table} WHERE {condition} ORDER BY 1");
        self.with(|db| {
            db.prepare(&query)?.query_map(params_from_iter(values), |row| row.get(0))?.collect()
        })
    }

    pub fn job_ids(&self, filter: &RunFilter) -> Result<Vec<u32>> {
        // To spare itself a sort, SQLite would pass over every member of a pool in search of its workers.
        let job = if filter.kinds.is_empty() { "job" } else { "+job" };
        self.distinct((job, "runs"), filter)
    }

    pub fn launch_ids(&self, filter: &RunFilter) -> Result<BTreeSet<u32>> {
        self.distinct(("launch", self.table_for(filter)?.name), filter)
    }

    /// The Slurm job names under which these runs were submitted.
    pub fn tags(&self, filter: &RunFilter) -> Result<BTreeSet<String>> {
        let tags: Vec<Option<String>> =
            self.distinct(("iif(held, NULL, record ->> '$.slot.tag')", "runs"), filter)?;
        Ok(tags.into_iter().flatten().collect())
    }

    /// The first of these runs in each submission.
    pub fn first_of_each_submission(&self, filter: &RunFilter) -> Result<Vec<RunRecord>> {
        let (condition, values) = filter.sql();
        let query = format!(
            "SELECT record, min(job) FROM runs WHERE NOT held AND {condition} GROUP BY record ->> '$.slot.tag', record ->> '$.slot.id'"
        );
        self.records(&query, params_from_iter(values))
    }

    /// The same runs as `filter`, oldest first, in parts that are small enough to hold.
    pub fn pages(&self, filter: &RunFilter) -> Result<Vec<RunFilter>> {
        Ok(self.job_ids(filter)?.chunks(PAGE).map(|ids| filter.narrowed_to(ids)).collect())
    }

    /// Those `pages` in which something can happen: all but the ones of a sweep that is only held back.
    pub fn lively_pages(&self, filter: &RunFilter) -> Result<Vec<RunFilter>> {
        let lively: BTreeSet<Option<u32>> = self
            .distinct(("iif(held AND NOT cancel AND job > launch, NULL, job)", "runs"), filter)?;
        let mut pages = self.pages(filter)?;
        pages.retain(|page| {
            page.span.is_some_and(|(first, last)| {
                lively.range(Some(first)..=Some(last)).next().is_some()
            })
        });
        Ok(pages)
    }

    /// Like `runs`, with one page in memory at a time.
    pub fn each_run(
        &self,
        filter: &RunFilter,
    ) -> Result<impl Iterator<Item = Result<RunRecord>> + use<>> {
        Ok(self.read_pages(self.pages(filter)?))
    }

    /// The same with the newest launch first, as listings have them.
    pub fn each_run_by_launch(
        &self,
        filter: &RunFilter,
    ) -> Result<impl Iterator<Item = Result<RunRecord>> + use<>> {
        let (jobs, mut pages) = (self.job_ids(filter)?, Vec::new());
        let mut earlier = &jobs[..];
        for launch in self.launch_ids(filter)?.into_iter().rev() {
            let own;
            (earlier, own) = earlier.split_at(earlier.partition_point(|job| *job < launch));
            pages.extend(own.chunks(PAGE).map(|ids| filter.narrowed_to(ids)));
        }
        Ok(self.read_pages(pages))
    }

    fn read_pages(&self, pages: Vec<RunFilter>) -> impl Iterator<Item = Result<RunRecord>> + use<> {
        let store = self.clone();
        pages.into_iter().flat_map(move |page| match store.runs(&page) {
            Ok(runs) => runs.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    /// The run among these that was submitted last. One whose id is in doubt counts as that.
    pub fn last_submitted(&self, filter: &RunFilter) -> Result<Option<RunRecord>> {
        let (condition, values) = filter.sql();
        let query = format!(
            "SELECT record FROM runs WHERE NOT held AND {condition} ORDER BY CAST(record ->> '$.slot.id' AS INTEGER) DESC NULLS FIRST LIMIT 1"
        );
        Ok(self.records(&query, params_from_iter(values))?.pop())
    }

    /// Gives these runs their details, and returns whether any had others.
    pub fn explain(&self, filter: &RunFilter, details: &str) -> Result<bool> {
        let (condition, mut values) = filter.sql();
        values.push(details.into());
        let details = format!("?{}", values.len());
        let change = format!(
            "UPDATE runs SET record = json_set(record, '$.details', {details}) WHERE {condition} AND record ->> 'details' IS NOT {details}"
        );
        self.with(|db| db.execute(&change, params_from_iter(values)).map(|count| count > 0))
    }

    /// Like `runs`, with only the first run of each sweep.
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
            "SELECT launch, state, count(*), min(sum(recoveries), 1000000000), max(ended), site FROM runs WHERE {condition} GROUP BY launch, state, site"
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
    pub fn busy_sites(&self, filter: &RunFilter) -> Result<Vec<SiteKey>> {
        self.sites_where("done = 0", filter)
    }

    pub fn sites(&self, filter: &RunFilter) -> Result<Vec<SiteKey>> {
        self.sites_where("1", filter)
    }

    fn sites_where(&self, also: &str, filter: &RunFilter) -> Result<Vec<SiteKey>> {
        let ((condition, values), table) = (filter.sql(), self.table_for(filter)?.name);
        let query = format!(
            "SELECT DISTINCT site, sites_file FROM {table} WHERE {also} AND site != '' AND {condition}"
        );
        let key = |row: &rusqlite::Row<'_>| {
            Ok(SiteKey { name: row.get(0)?, file: row.get::<_, String>(1)?.into() })
        };
        self.with(|db| db.prepare(&query)?.query_map(params_from_iter(values), key)?.collect())
    }

    /// How many runs have no place in Slurm yet.
    pub fn held_back(&self) -> Result<u32> {
        self.with(|db| {
            db.query_row(
                "SELECT count(*) FROM runs WHERE done = 0 AND held AND site != '' AND kind < 2",
                [],
                |row| row.get(0),
            )
        })
    }

    /// Takes each run's job and task.
    pub fn ask_to_cancel(&self, runs: &[(u32, u32)]) -> Result<()> {
        self.durably(true, |db| {
            let transaction = db.transaction()?;
            for (job, task) in runs {
                transaction
                    .prepare_cached(
                        "UPDATE runs SET cancel = 1 WHERE job = ? AND task = ? AND done = 0",
                    )?
                    .execute([job, task])?;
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
