//! Finds out what a site that refused a job wants instead, by asking `sbatch --test-only`. Sites
//! word their refusals as they like, so the words are not relied on.

use std::collections::BTreeSet;

use super::Choice;
use crate::base::caller::Caller;
use crate::base::text;
use crate::model::plan::{Candidate, SiteFacts};
use crate::model::settings::{GpuForm, MemoryForm};
use crate::model::slurm::TimeLimit;
use crate::script;

/// Short enough for any limit.
const TRIAL_TIME: TimeLimit = TimeLimit(300);

/// The changes with which sbatch takes the job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Remedy {
    time: bool,
    account: bool,
    gpus: Option<(&'static str, GpuForm)>,
    memory: Option<(&'static str, MemoryForm)>,
}

impl Remedy {
    /// The settings to change, with their values.
    pub fn settings(&self) -> Vec<(&'static str, &'static str)> {
        let gpus = self.gpus.map(|(name, _)| ("request_gpus", name));
        gpus.into_iter().chain(self.memory.map(|(name, _)| ("request_memory", name))).collect()
    }
}

/// The first of a job's account, QOS and partitions that the site does not have for the user: its flag, and the names that it has.
pub(super) fn unknown_name(
    site: &SiteFacts,
    [account, qos, partition]: [Option<&str>; 3],
) -> Option<(&'static str, String)> {
    let (all, partitions) = (&site.policy.associations, &site.catalog.partitions);
    // Slurm folds the case of accounts and QOSes, and not of partitions.
    let unless_own = |flag, stated: Option<&str>, own: BTreeSet<&String>| {
        let is_unknown = !own.is_empty() && !own.contains(&stated?.to_lowercase());
        is_unknown.then(|| (flag, text::list(own)))
    };
    let unless_there = || {
        let exists = |name| partitions.iter().any(|own| own.name == name);
        let listed = partitions.iter().filter(|own| own.is_listed()).map(|own| &own.name);
        (!partition?.split(',').all(exists)).then(|| ("partition", text::list(listed)))
    };
    unless_own("account", account, all.iter().map(|own| &own.account).collect())
        .or_else(|| unless_own("qos", qos, all.iter().flat_map(|own| &own.qoses).collect()))
        .or_else(unless_there)
}

impl Choice {
    /// What only the user can supply, if the site insists on any.
    pub fn demands(&self, remedy: Remedy) -> Option<String> {
        let own: BTreeSet<_> =
            self.facts.policy.associations.iter().map(|own| &own.account).collect();
        let yours = match own.is_empty() {
            true => String::new(),
            false => format!(" (yours: {})", text::list(own)),
        };
        Some(match (remedy.time, remedy.account) {
            (true, true) => format!(
                "the site wants a time limit and an account: pass --time and --account{yours}"
            ),
            (true, false) => "the site wants a time limit: pass --time".into(),
            (false, true) => format!("the site wants an account: pass --account{yours}"),
            (false, false) => return None,
        })
    }

    /// The next step, if the job names an account or QOS that the user does not have.
    pub fn unknown_name(&self) -> Option<String> {
        let scope = &self.candidate.scope;
        let [account, qos] = [("account", &scope.account), ("qos", &scope.qos)]
            .map(|(flag, stated)| stated.as_deref().or(scope.option(flag)));
        let (flag, own) = unknown_name(&self.facts, [account, qos, None])?;
        Some(format!("pass --{flag} with one of yours: {own}"))
    }

    /// With `forms`, the other ways to ask for GPUs and memory are tried too, which takes up to 16 trials.
    pub async fn find_remedy(&self, forms: bool, caller: &Caller) -> Option<Remedy> {
        let Candidate { placement, scope, .. } = &self.candidate;
        let supplied = Remedy {
            time: scope.time.as_ref().is_none_or(|time| time.limit.is_none()),
            account: scope.account.is_none()
                && !scope.has_option("account")
                && self.facts.policy.default_account.is_some(),
            ..Remedy::default()
        };
        let gpus = GpuForm::NAMED.into_iter().filter(|(_, form)| {
            forms && placement.gpu.is_some() && *form != scope.request_gpus.unwrap_or_default()
        });
        let memories = MemoryForm::NAMED.into_iter().filter(|(_, form)| {
            forms && placement.memory.is_some() && *form != placement.memory_form
        });
        let mut memories: Vec<_> = [None].into_iter().chain(memories.map(Some)).collect();
        // This form comes last, since it leaves a task without GPUs asking with --mem.
        memories.sort_by_key(|own| matches!(own, Some((_, MemoryForm::PerGpu))));
        for gpus in [None].into_iter().chain(gpus.map(Some)) {
            for memory in memories.iter().copied() {
                let mut remedy = Remedy { gpus, memory, ..supplied };
                if remedy == Remedy::default() || !self.is_taken_with(remedy, caller).await {
                    continue;
                }
                // Only what is needed is kept.
                for leave_out in
                    [|own| Remedy { time: false, ..own }, |own| Remedy { account: false, ..own }]
                {
                    let less: Remedy = leave_out(remedy);
                    if less != remedy && self.is_taken_with(less, caller).await {
                        remedy = less;
                    }
                }
                return Some(remedy);
            }
        }
        None
    }

    async fn is_taken_with(&self, remedy: Remedy, caller: &Caller) -> bool {
        let Candidate { mut placement, mut scope, .. } = self.candidate.clone();
        if remedy.time {
            placement.time = Some(TRIAL_TIME);
        }
        if remedy.account {
            scope.account = self.facts.policy.default_account.clone();
        }
        if let (Some((_, form)), Some(gpu)) = (remedy.gpus, &mut placement.gpu) {
            scope.request_gpus = Some(form);
            gpu.gres_type.take_if(|_| form == GpuForm::UntypedGres);
        }
        if let Some((_, form)) = remedy.memory {
            placement.memory_form = form;
            placement.memory.take_if(|_| form == MemoryForm::None);
        }
        let (base, arguments) =
            (self.facts.base(&scope), script::sbatch_arguments("tow-trial", &placement, &scope));
        self.site.would_accept(caller, &base.unwrap_or_default(), &arguments).await.is_ok()
    }
}
