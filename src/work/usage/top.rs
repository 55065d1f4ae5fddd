//! `top`: the newest reading of everything that holds nodes.

use wildmatch::WildMatch;

use super::Subject;
use super::records::Detail;
use crate::api::{Activity, WorkKind};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::timing;
use crate::model::filter::{RunFilter, RunKind};
use crate::model::state::ManagedState;
use crate::store::{Phase, RunRecord};
use crate::work::managed::Pool;
use crate::work::services::Services;

impl Subject {
    /// With no readings yet.
    fn activity(&self, kind: WorkKind, id: String, name: String) -> Activity {
        Activity {
            kind,
            id,
            name,
            site: self.site.name.clone(),
            gpu: self.gpu.clone(),
            num_nodes: self.nodes,
            requested: self.request,
            nodes: Vec::new(),
            details: None,
        }
    }
}

impl Services {
    /// `names` are globs. It goes by the states that are stored.
    pub async fn top(&self, names: &[String], caller: &Caller) -> Result<Vec<Activity>> {
        let mut work = self.running_work()?;
        let patterns = Vec::from_iter(names.iter().map(|name| WildMatch::new(name)));
        work.retain(|(own, _)| {
            let words =
                [&own.id, &own.name].into_iter().flat_map(|all| [all.as_str(), first_word(all)]);
            names.is_empty()
                || words.into_iter().any(|word| {
                    patterns.iter().any(|one| one.matches(word))
                        || names.iter().any(|range| is_within(word, range))
                })
        });
        let (mut all, subjects): (Vec<_>, Vec<_>) = work.into_iter().unzip();
        let found = self.read_records(&subjects, Detail::Last, timing::LISTING, caller).await;
        for (activity, found) in all.iter_mut().zip(found) {
            let found = match found {
                Ok(found) => found,
                Err(error) => {
                    activity.details = Some(error.summary());
                    continue;
                }
            };
            activity.nodes =
                found.records.iter().filter_map(|own| own.current(found.now)).collect();
            let age = activity
                .nodes
                .iter()
                .map(|own| found.now - own.at)
                .max()
                .filter(|age| *age > timing::OLD_READING);
            let (read, held) = (activity.nodes.len(), activity.num_nodes as usize);
            activity.details = activity.details.take().or(match read {
                0 if found.records.is_empty() => Some("no reading yet".into()),
                0 => Some("its readings have stopped".into()),
                _ if read < held => Some(format!("only {read} of {held} nodes have a reading")),
                _ => age.map(|age| format!("read {} ago", crate::base::text::duration(age))),
            });
        }
        Ok(all)
    }

    fn running_work(&self) -> Result<Vec<(Activity, Subject)>> {
        let mut work = Vec::new();
        for record in self.store.current_allocations()? {
            if matches!(record.phase, Phase::Running { .. }) {
                let subject = Subject::of_allocation(&record);
                let mut activity =
                    subject.activity(WorkKind::Allocation, record.name.clone(), record.name);
                activity.details = (!record.has_workers).then(|| "an older tow launched it".into());
                work.push((activity, subject));
            }
        }
        let states = {
            use ManagedState::*;
            vec![Starting, Running, Recovering, WindingDown, Cancelling]
        };
        let filter =
            RunFilter { states, ..RunFilter::default().unfinished().of_kinds(RunKind::IN_SLURM) };
        let mut runs = self.store.runs(&filter)?;
        runs.retain(|run| !run.node_list.is_empty());
        for (run, subject) in runs.iter().zip(self.subjects_of(&runs)?) {
            let Some(subject) = subject else { continue };
            let (kind, id, name) = self.names_of(run)?;
            work.push((subject.activity(kind, id, name), subject));
        }
        Ok(work)
    }

    fn names_of(&self, run: &RunRecord) -> Result<(WorkKind, String, String)> {
        if run.as_worker().is_some()
            && let Some(pool) = Pool::of(&self.store, &self.store.launch(run.launch)?)?
        {
            let id = format!("{}/{}", pool.name, pool.number_of(run));
            return Ok((WorkKind::Worker, id, run.name.clone()));
        }
        let task = if run.tasks > 1 { format!(".{}", run.task) } else { String::new() };
        let name = format!("{} {}", run.name, run.label).trim_end().into();
        Ok((WorkKind::Job, format!("{}{task}", run.job), name))
    }
}

/// A job's id without its task, a worker's pool, or a sweep's name without a job's parameters.
fn first_word(text: &str) -> &str {
    text.split(['.', '/', ' ']).next().unwrap_or(text)
}

/// Whether it is an id in a range such as 7-56.
fn is_within(word: &str, range: &str) -> bool {
    let number = |word: &str| word.parse::<u32>().ok();
    let ends = range.split_once('-').and_then(|(first, last)| number(first).zip(number(last)));
    ends.zip(number(word)).is_some_and(|((first, last), id)| (first..=last).contains(&id))
}
