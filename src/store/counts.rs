//! Questions about many runs that need no row of each.
//!
//! A watcher asks several times a second how many runs are unfinished, and of which launches. So triggers keep the
//! table `run_counts`, which has one row for all the runs of a launch that are alike. Its view `counted_runs` has the
//! columns of `runs` that most filters use, with the launch's first job as `job`, so that the same SQL fits both.

use std::collections::BTreeMap;

use rusqlite::params_from_iter;

use super::Store;
use crate::base::error::Result;
use crate::model::filter::RunFilter;
use crate::model::state::ManagedState;

/// Where a filter's runs are found.
#[derive(Debug, PartialEq)]
pub(super) struct Table {
    pub name: &'static str,
    /// The SQL for how many runs the chosen rows stand for.
    count: &'static str,
}

const EACH: Table = Table { name: "runs", count: "count(*)" };
const COUNTED: Table = Table { name: "counted_runs", count: "coalesce(sum(runs), 0)" };

impl Store {
    /// The counts, unless the filter could tell apart runs that are counted together.
    pub(super) fn table_for(&self, filter: &RunFilter) -> Result<Table> {
        let RunFilter {
            ids,
            span,
            names,
            search: None,
            after: None,
            before: None,
            launches: None,
            jobs: None,
            is_in_doubt: false,
            is_leaving: false,
            states: _,
            unfinished: _,
            site: _,
            sites_file: _,
            due: _,
            launch: _,
            pool: _,
            kinds: _,
        } = filter
        else {
            return Ok(EACH);
        };
        if !names.is_empty() {
            return Ok(EACH);
        }
        let next_launch = "SELECT launch FROM runs WHERE job >= ?1 ORDER BY job LIMIT 1";
        let is_within_launch = format!("SELECT 1 WHERE ({next_launch}) < ?1");
        self.with(|db| {
            let mut is_within_launch = db.prepare_cached(&is_within_launch)?;
            for &(first, last) in ids.iter().chain(span) {
                if is_within_launch.exists([first])?
                    || is_within_launch.exists([i64::from(last) + 1])?
                {
                    return Ok(EACH);
                }
            }
            Ok(COUNTED)
        })
    }

    pub fn count(&self, filter: &RunFilter) -> Result<u32> {
        let ((condition, values), Table { name, count }) = (filter.sql(), self.table_for(filter)?);
        let query = format!("SELECT {count} FROM {name} WHERE {condition}");
        self.with(|db| {
            db.prepare_cached(&query)?.query_row(params_from_iter(values), |row| row.get(0))
        })
    }

    /// Has only the states that some run is in.
    pub fn count_by_state(&self, filter: &RunFilter) -> Result<BTreeMap<ManagedState, u32>> {
        let ((condition, values), Table { name, count }) = (filter.sql(), self.table_for(filter)?);
        let query = format!("SELECT state, {count} FROM {name} WHERE {condition} GROUP BY state");
        let read = |row: &rusqlite::Row<'_>| {
            Ok((row.get::<_, String>(0)?.parse().unwrap_or_default(), row.get(1)?))
        };
        self.with(|db| {
            db.prepare_cached(&query)?.query_map(params_from_iter(values), read)?.collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{RunRecord, SiteKey};

    #[test]
    fn the_counts_agree_with_the_runs_after_each_change() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(&directory.path().join("state.db")).unwrap();
        let key = SiteKey { name: "a".into(), file: Default::default() };
        let ids = |first, last| RunFilter { ids: vec![(first, last)], ..Default::default() };
        let check = || {
            for (filter, expected) in [
                (RunFilter::default(), COUNTED),
                (RunFilter::default().on(&key).unfinished(), COUNTED),
                (RunFilter { due: true, ..Default::default() }, COUNTED),
                (RunFilter { states: vec![ManagedState::Running], ..ids(1, 4) }, COUNTED),
                (ids(5, u32::MAX), COUNTED),
                (ids(1, 3), EACH),
                (ids(2, 8), EACH),
                (RunFilter { span: Some((6, 6)), ..ids(1, 8) }, EACH),
                (RunFilter { jobs: Some(2), ..Default::default() }, EACH),
            ] {
                let (runs, mut by_state) = (store.runs(&filter).unwrap(), BTreeMap::new());
                runs.iter().for_each(|run| *by_state.entry(run.state).or_default() += 1);
                let launches = runs.iter().map(|run| run.launch).collect();
                assert_eq!(store.table_for(&filter).unwrap(), expected, "{filter:?}");
                assert_eq!(store.count(&filter).unwrap() as usize, runs.len(), "{filter:?}");
                assert_eq!(store.count_by_state(&filter).unwrap(), by_state, "{filter:?}");
                assert_eq!(store.launch_ids(&filter).unwrap(), launches, "{filter:?}");
            }
        };
        let run = |job| {
            let launch = if job < 5 { 1 } else { 5 };
            RunRecord { job, launch, site: "a".into(), ..Default::default() }
        };
        store.save_runs((1..=8).map(run), false).unwrap();
        check();
        store.ask_to_cancel(&[(2, 0), (6, 0)]).unwrap();
        check();
        for state in [ManagedState::Running, ManagedState::Succeeded] {
            store.save_runs((1..=6).map(|job| RunRecord { state, ..run(job) }), false).unwrap();
            check();
        }
        store
            .save_runs((7..=8).map(|job| RunRecord { site: "b".into(), ..run(job) }), false)
            .unwrap();
        check();
        store.with(|db| db.execute("DELETE FROM runs WHERE job IN (1, 8)", [])).unwrap();
        check();
    }
}
