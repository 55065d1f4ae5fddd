//! `usage`: GPU-hours. The nodes' records are read into the store's ledger, and once more after their work has ended.

use std::collections::BTreeMap;

use super::Subject;
use super::records::Detail;
use crate::api::UsageRow;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::timing;
use crate::model::filter::{RunFilter, RunKind};
use crate::model::usage::{Record, Span};
use crate::store::{LedgerEntry, RunRecord};
use crate::work::services::Services;

/// Work that has had GPUs.
struct Account {
    subject: Subject,
    name: String,
    end: Option<String>,
    /// From when to when it is known to have had them, for want of a record.
    times: Option<(i64, i64)>,
}

impl Services {
    pub async fn usage(&self, seconds: u32, caller: &Caller) -> Result<Vec<UsageRow>> {
        let since = timing::now() - i64::from(seconds);
        self.update_ledger(since, caller).await?;
        let mut sums = BTreeMap::<_, [f64; 3]>::new();
        for LedgerEntry { site, gpu, name, spans, .. } in self.store.ledger_since(since)? {
            let sum = sums.entry((site, gpu, name)).or_default();
            for span in spans {
                for (sum, seconds) in sum.iter_mut().zip([span.held, span.known, span.idle]) {
                    *sum += seconds as f64 * span.share_after(since);
                }
            }
        }
        let hours = |seconds: f64| (seconds.max(0.0) / 3600.0 * 1e4).round() / 1e4;
        let row = |((site, gpu, name), [held, known, idle]): (_, [f64; 3])| UsageRow {
            site,
            gpu,
            name,
            gpu_hours: hours(held),
            idle_gpu_hours: (known > 0.0).then(|| hours(idle)),
            unknown_gpu_hours: hours(held - known),
        };
        Ok(sums.into_iter().map(row).collect())
    }

    /// For the work that had not ended by `since`. What cannot be read keeps its last entry, with a warning.
    pub async fn update_ledger(&self, since: i64, caller: &Caller) -> Result<()> {
        let ends = self.store.ledger_ends()?;
        let known_end =
            |own: &Account| ends.get(&(own.subject.site.name.clone(), own.subject.dir.clone()));
        let mut accounts = self.accounts(since)?;
        accounts.retain(|own| own.end.is_none() || known_end(own) != Some(&own.end));
        let subjects = Vec::from_iter(accounts.iter().map(|own| own.subject.clone()));
        let reading =
            async { Ok(self.read_records(&subjects, Detail::Outline, timing::CALL, caller).await) };
        let (mut entries, mut failures) = (Vec::new(), BTreeMap::new());
        for (account, found) in accounts.into_iter().zip(caller.unless_gone(reading).await?) {
            match found {
                // A purge may have taken what was read before.
                Ok(found)
                    if found.records.is_empty()
                        && account.times.is_none()
                        && known_end(&account).is_some() => {}
                Ok(found) => entries.push(account.entry(&found.records)),
                Err(error) => drop(failures.insert(account.subject.site.name, error)),
            }
        }
        caller.warn_all(failures.iter().map(|(site, error)| {
            format!("{site}: some GPU-hours are missing or out of date: {}", error.summary())
        }));
        self.store.save_ledger(&entries)
    }

    fn accounts(&self, since: i64) -> Result<Vec<Account>> {
        let mut all = Vec::new();
        for record in self.store.all_allocations()? {
            let subject = Subject {
                dir: record.dir.clone(),
                has_holds: true,
                ..Subject::of_allocation(&record)
            };
            let end = record.has_ended().then(|| record.hold.to_string());
            all.push(Account { subject, name: record.name, end, times: None });
        }
        for page in self.store.pages(&RunFilter::default().of_kinds(RunKind::IN_SLURM))? {
            let mut runs = self.store.runs(&page)?;
            runs.retain(|run| run.ended_at.is_none_or(|at| at > since));
            for (run, subject) in runs.iter().zip(self.subjects_of(&runs)?) {
                all.extend(subject.map(|subject| Account::of(run, subject)));
            }
        }
        all.retain(|own| own.subject.request.gpus > 0);
        Ok(all)
    }
}

impl Account {
    fn of(run: &RunRecord, subject: Subject) -> Self {
        Self {
            subject: Subject { attempt: None, ..subject },
            name: run.name.clone(),
            end: run.ended_at.map(|at| format!("{}.{at}", run.attempt)),
            times: run.started_at.map(|from| (from, run.ended_at.unwrap_or_else(timing::now))),
        }
    }

    fn entry(self, records: &[Record]) -> LedgerEntry {
        let Self { subject, name, end, times } = self;
        let mut spans = Vec::from_iter(records.iter().flat_map(Record::spans));
        // An sbatch script has a record of its first node alone, and a job may end before its first sample.
        let unread_nodes = u64::from(subject.nodes).saturating_sub(records.len() as u64);
        if let Some((from, to)) = times.filter(|_| unread_nodes > 0) {
            let held = u64::try_from(to - from).unwrap_or(0)
                * u64::from(subject.request.gpus)
                * unread_nodes;
            spans.push(Span { from, to, held, ..Span::default() });
        }
        let gpu = subject.gpu.unwrap_or_default();
        LedgerEntry { site: subject.site.name, dir: subject.dir, gpu, name, end, spans }
    }
}
