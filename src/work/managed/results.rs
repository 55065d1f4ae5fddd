//! `jobs results`: one small file of each job, as a row of a table.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;

use super::Managed;
use super::words::warn_of_stale;
use crate::api::outcome::deciding_by;
use crate::api::{self, JobsResults};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::{text, timing};
use crate::model::filter::RunFilter;
use crate::model::results::{self, MAX_KEYS, Row, Value, Values};
use crate::model::state::ManagedState;
use crate::model::task::MASK;
use crate::store::{RunRecord, SiteKey};
use crate::work::files::{SmallFile, Unread, read_small};

/// For each of so many jobs, a site gets two calls.
const JOBS_AT_ONCE: usize = 5000;
/// The memory that all values may take, at `VALUE_OVERHEAD` each beside their text.
const MAX_TABLE_BYTES: usize = 128 << 20;
const VALUE_OVERHEAD: usize = 100;
const REASONS_SHOWN: usize = 5;
const MISSING: &str = "there is no such file";

/// A place where a row's file may be. The tasks of a group have one each.
struct Source {
    row: usize,
    launch: u32,
    file: SmallFile,
}

/// The rows so far, and what their values add up to.
#[derive(Default)]
struct Collected {
    rows: Vec<Row>,
    keys: HashSet<String>,
    bytes: usize,
}

impl Managed {
    pub async fn results(
        self: &Arc<Self>,
        request: JobsResults,
        caller: &Caller,
    ) -> Result<Vec<Row>> {
        let file = below_workdir(&request.file)?;
        let filter = self.pinned(&api::named(&request.jobs)?)?;
        warn_of_stale(self.freshen(&filter, timing::JOBS_FRESH, caller).await?, caller);
        self.warn_of_pools(&filter, caller)?;
        let (mut all, sites) = self.empty_rows(&filter, file)?;
        let mut paths = HashSet::new();
        if sites
            .iter()
            .any(|(site, own)| own.iter().any(|own| !paths.insert((site, &own.file.path))))
        {
            caller.warn(format!(
                "an array's jobs share one workdir, so they all show the same {file}; name each one's own, as in 'out-$SLURM_ARRAY_TASK_ID.json'"
            ));
        }
        let (asked, mut failures) = (sites.len(), Vec::new());
        for (site, sources) in sites {
            let rows = Vec::from_iter(sources.iter().map(|source| source.row));
            let reading = async { Ok(self.read_results(&site, sources, &mut all, caller).await) };
            if let Err(error) = caller.unless_gone(reading).await? {
                rows.into_iter()
                    .for_each(|row| all.set(row, || Err(Unread::Refused(error.summary()))));
                failures.push(error);
            }
            all.check_size()?;
        }
        caller.waiting("");
        if let Some(error) = failures.pop().filter(|_| failures.len() + 1 == asked) {
            return Err(error);
        }
        caller.warn_all(sum_up(&all.rows, file));
        match &request.sort {
            Some(key) => results::sort(all.rows, key),
            None => Ok(all.rows),
        }
    }

    /// A row for each job, and where their files are on each site.
    fn empty_rows(
        &self,
        filter: &RunFilter,
        file: &str,
    ) -> Result<(Collected, BTreeMap<SiteKey, Vec<Source>>)> {
        let (mut all, mut sites) = (Collected::default(), BTreeMap::<_, Vec<_>>::new());
        self.each_job(filter, |tasks, status| {
            // A directory that is looked for too early may stay hidden.
            let mut begun = Vec::from_iter(tasks.iter().filter(|run| run.has_begun));
            begun.sort_by_key(|run| run.auxiliary);
            begun.dedup_by_key(|run| &run.workdir);
            for run in &begun {
                let path = format!("{}/{}", run.workdir, with_parameters(file, run)?);
                let file = SmallFile { workdir: run.workdir.clone(), path };
                let source = Source { row: all.rows.len(), launch: run.launch, file };
                sites.entry(run.site_key()).or_default().push(source);
            }
            all.rows.push(Row {
                job_id: tasks[0].job,
                job_name: tasks[0].name.clone(),
                status,
                parameters: tasks[0].parameters.iter().cloned().collect(),
                values: Values::new(),
                error: Some(
                    if begun.is_empty() { "the job has not started" } else { MISSING }.into(),
                ),
            });
            Ok(())
        })?;
        Ok((all, sites))
    }

    /// Gives `visit` each job's tasks, and the state of the job as a whole.
    pub(super) fn each_job(
        &self,
        filter: &RunFilter,
        mut visit: impl FnMut(&[RunRecord], ManagedState) -> Result<()>,
    ) -> Result<()> {
        let store = &self.services.store;
        let cancelling = store.to_cancel()?;
        let state = |run: &RunRecord| match cancelling.contains(&(run.job, run.task)) {
            true => ManagedState::Cancelling,
            false => run.state,
        };
        for page in store.pages(filter)? {
            for tasks in store.runs(&page)?.chunk_by(|one, next| one.job == next.job) {
                let deciding = deciding_by(tasks, |run| !run.auxiliary, state).unwrap_or(0);
                visit(tasks, state(&tasks[deciding]))?;
            }
        }
        Ok(())
    }

    async fn read_results(
        &self,
        site: &SiteKey,
        sources: Vec<Source>,
        all: &mut Collected,
        caller: &Caller,
    ) -> Result<()> {
        let mut secrets = BTreeMap::new();
        for launch in HashSet::<u32>::from_iter(sources.iter().map(|source| source.launch)) {
            secrets.insert(launch, self.services.store.launch(launch)?.secrets);
        }
        let (site, total) = (self.reach(site, caller).await?, sources.len());
        let (owners, files): (Vec<_>, Vec<_>) =
            sources.into_iter().map(|own| ((own.row, &secrets[&own.launch]), own.file)).unzip();
        for (part, files) in files.chunks(JOBS_AT_ONCE).enumerate() {
            let first = part * JOBS_AT_ONCE;
            if first > 0 {
                caller.waiting(format!("Read {first} of {total} files on {}", site.name));
            }
            let take = |at: usize, contents: Result<&[u8], Unread>| {
                let ((row, secrets), SmallFile { workdir, path }) =
                    (owners[first + at], &files[at]);
                all.set(row, || {
                    results::parse(&path[workdir.len() + 1..], contents?)
                        .map(|values| mask(values, secrets))
                        .map_err(|error| Unread::Refused(error.message))
                });
            };
            read_small(&site, files, caller, take).await?;
            all.check_size()?;
        }
        Ok(())
    }
}

impl Collected {
    /// Of a job's several files, the first that gives values counts.
    fn set(&mut self, row: usize, read: impl FnOnce() -> Result<Values, Unread>) {
        if self.rows[row].error.is_none() || self.check_size().is_err() {
            return;
        }
        let row = &mut self.rows[row];
        match read() {
            Ok(values) => {
                for (key, value) in &values {
                    self.bytes += key.len() + value.size() + VALUE_OVERHEAD;
                    if !self.keys.contains(key) {
                        self.keys.insert(key.clone());
                    }
                }
                (row.values, row.error) = (values, None);
            }
            Err(Unread::Refused(why)) => row.error = Some(why),
            // The row says so already, unless another of its files has given a better reason.
            Err(Unread::Missing) => {}
        }
    }

    fn check_size(&self) -> Result<()> {
        let limit = match () {
            () if self.keys.len() > MAX_KEYS => format!("{MAX_KEYS} different keys"),
            () if self.bytes > MAX_TABLE_BYTES => format!("{} MiB", MAX_TABLE_BYTES >> 20),
            () => return Ok(()),
        };
        Err(Error::new(format!("the jobs' values pass the limit of {limit} in all"))
            .hint("name fewer jobs, or fetch the files with `tow jobs gather`"))
    }
}

fn below_workdir(file: &str) -> Result<&str> {
    let below = file.strip_prefix("~/sky_workdir/").unwrap_or(file);
    let leaves = below.starts_with('/') || below.starts_with("~/");
    if below.is_empty() || leaves || below.split('/').any(|part| part == "..") {
        return Err(Error::usage(format!("`{file}` is not a path in a job's workdir"))
            .hint("write it from the workdir on, as in out/metrics.json"));
    }
    Ok(below)
}

/// With the run's own value for each `$NAME` that is one of its parameters.
fn with_parameters(file: &str, run: &RunRecord) -> Result<String> {
    let value =
        |name: &str, _| Some(run.parameters.iter().rfind(|(own, _)| own == name)?.1.clone());
    text::substitute(file, text::MAX_PATH_BYTES, value).ok_or_else(|| {
        Error::usage(format!("the file's path passes the limit of 16 KiB for job {}", run.job))
            .hint("write it from the workdir on, as in out/metrics.json")
    })
}

/// Jobs often write down their settings. The values of secrets are not kept here, so only a name can tell.
fn mask(mut values: Values, secrets: &[String]) -> Values {
    for (key, value) in &mut values {
        if key.split('.').any(|part| secrets.iter().any(|name| name.eq_ignore_ascii_case(part))) {
            *value = Value::string(MASK);
        }
    }
    values
}

/// One warning for all the jobs whose file gave nothing, with a line for each reason.
fn sum_up(rows: &[Row], file: &str) -> Option<String> {
    let mut reasons = IndexMap::<&str, Vec<u32>>::new();
    for (why, job) in rows.iter().filter_map(|row| Some((row.error.as_ref()?, row.job_id))) {
        reasons.entry(why).or_default().push(job);
    }
    reasons.sort_by_cached_key(|_, jobs| std::cmp::Reverse(jobs.len()));
    let failed: usize = reasons.values().map(Vec::len).sum();
    let mut lines =
        vec![format!("{file} gives no values for {failed} of {}", text::count(rows.len(), "job"))];
    for (why, jobs) in reasons.iter().take(REASONS_SHOWN) {
        lines.push(format!("job {}: {why}", text::and_more(jobs[0], jobs.len())));
    }
    if reasons.len() > REASONS_SHOWN {
        lines.push("`-o json` has the reason for each of the others".into());
    }
    (failed > 0).then(|| lines.join("\n  "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collected(jobs: u32) -> Collected {
        let row = |job_id| Row {
            job_id,
            job_name: "grid".into(),
            status: ManagedState::Succeeded,
            parameters: IndexMap::new(),
            values: Values::new(),
            error: Some(MISSING.into()),
        };
        Collected { rows: (1..=jobs).map(row).collect(), ..Collected::default() }
    }

    fn one(key: &str, text: &str) -> Result<Values, Unread> {
        Ok(Values::from([(key.into(), Value::string(text))]))
    }

    #[test]
    fn the_file_is_named_from_the_workdir() {
        assert_eq!(below_workdir("~/sky_workdir/out/m..json"), Ok("out/m..json"));
        for wrong in ["", "/m.json", "~/m.json", "../m.json", "out/../../m.json"] {
            assert_eq!(below_workdir(wrong).unwrap_err().exit_code(), 2, "{wrong}");
        }
    }

    #[test]
    fn a_job_keeps_its_first_values_or_else_a_reason_that_says_something() {
        let (mut all, empty) = (collected(4), || Unread::Refused("it is empty".into()));
        assert!(sum_up(&all.rows[..0], "m").is_none());
        for read in [Err(empty()), one("a", "first"), one("a", "second")] {
            all.set(0, || read);
        }
        [empty(), Unread::Missing].into_iter().for_each(|why| all.set(1, || Err(why)));
        assert_eq!(all.rows[0].values["a"].text().unwrap(), "first");
        assert_eq!(
            sum_up(&all.rows, "m").unwrap(),
            "m gives no values for 3 of 4 jobs\n  job 3 and 1 more: there is no such file\n  job 2: it is empty"
        );
    }

    #[test]
    fn a_table_stops_growing_at_its_limits() {
        let mut wide = collected(2000);
        (0..2000).for_each(|row| wide.set(row, || one(&row.to_string(), "")));
        assert!(wide.check_size().unwrap_err().message.contains("1000 different keys"));
        assert_eq!(wide.keys.len(), MAX_KEYS + 1);
        let mut long = Collected { bytes: MAX_TABLE_BYTES, ..collected(1) };
        long.set(0, || one("a", ""));
        assert!(long.check_size().unwrap_err().message.contains("128 MiB"));
    }
}
