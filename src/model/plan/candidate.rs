//! Turns the sizes that fit a partition's nodes into a request: its form, its time, and what the
//! limits of the account and QOS make of it.

use super::fit::Request;
use super::limits::Demand;
use super::placement::Stated;
use super::{Candidate, Misfit, PlacedGpu, Placement, Readiness, Room, access};
use crate::base::text;
use crate::model::settings::{GpuForm, MemoryForm, Scope};
use crate::model::slurm::{Memory, TimeLimit};
use crate::model::task::MemoryRequest;

impl Request<'_> {
    /// The least that the task itself asks for.
    pub(super) fn stated(&self) -> Stated {
        let cpus = self.resources.cpus.map(|cpus| cpus.count);
        let memory = self.resources.memory.and_then(|memory| match memory {
            MemoryRequest::Exactly(memory) | MemoryRequest::AtLeast(memory) => Some(memory),
            MemoryRequest::PerCpu(each) => Some(Memory(each.0 * u64::from(cpus.unwrap_or(1)))),
            MemoryRequest::SiteDefault => None,
        });
        let is_asked =
            self.partition.tracks_memory && self.scope.request_memory != Some(MemoryForm::None);
        let time = self.scope.time.as_ref().and_then(|time| time.limit);
        let names_partition = self.resources.partition.is_some() || self.scope.partition.is_some();
        Stated { cpus, memory: memory.filter(|_| is_asked), time, names_partition }
    }

    pub(super) fn candidate(
        &self,
        mut gpu: Option<PlacedGpu>,
        cpus: Option<u32>,
        memory: Option<Memory>,
        readiness: Readiness,
    ) -> Candidate {
        // Slurm refuses two ways of asking for the same thing. What the task states beats an
        // option, and an option beats a default.
        let (mut scope, mut notices) = (self.scope.clone(), Vec::new());
        let mut wanted = |directive: &str, stated: bool, rivals: &[&str]| {
            for rival in rivals.iter().filter(|rival| stated && self.scope.has_option(rival)) {
                scope.sbatch_options.remove(*rival);
                notices.push(format!(
                    "the sbatch option `{rival}` gives way to the task's own request"
                ));
            }
            !scope.omits(directive) && !rivals.iter().any(|rival| scope.has_option(rival))
        };
        let cpus = cpus
            .filter(|_| wanted("cpus-per-task", self.resources.cpus.is_some(), &["cpus-per-gpu"]));
        let memory = memory.filter(|_| {
            wanted("mem", self.resources.memory.is_some(), &["mem-per-cpu", "mem-per-gpu"])
        });
        if scope.request_gpus == Some(GpuForm::UntypedGres) {
            gpu.iter_mut().for_each(|gpu| gpu.gres_type = None);
        }
        let image = self.resources.image.as_ref().and_then(|all| all.container(&self.site.name));
        notices.extend(self.advice(&scope, image.is_some()));
        notices.extend(self.task.tool_notices(&self.site.machine(image, &scope)));
        let placement = Placement {
            site: self.site.name.clone(),
            partition: self.partition.name.clone(),
            nodes: self.task.nodes(),
            gpu,
            cpus,
            memory,
            image: image.map(String::from),
            runtime: image.and_then(|image| self.site.runtime(image, self.scope)),
            memory_form: match scope.request_memory.unwrap_or_default() {
                MemoryForm::PerCpu if scope.has_option("cpus-per-gpu") => MemoryForm::PerGpu,
                form => form,
            },
            stated: Some(self.stated()),
            ..Placement::default()
        };
        Candidate {
            placement,
            scope,
            readiness,
            preference: 0,
            wanted: self.resources.clone(),
            room: Room::default(),
            notices,
            is_at_limit: false,
            is_last_resort: !self.is_usual() && access::is_uncertain(self.partition, self.terms),
            closeness: (0, !self.partition.default, false),
        }
    }

    /// What may not work as the task's author expects.
    fn advice(&self, scope: &Scope, in_container: bool) -> Vec<String> {
        let calls_slurm =
            |script: &String| script.lines().any(|line| line.trim_start().starts_with("srun "));
        let mut scripts = [&self.task.setup, &self.task.run].into_iter().flatten();
        let warns_itself = self.resources.recovery.as_ref().is_some_and(|own| own.on_timeout > 0);
        let all = [
            (
                in_container && self.task.run.iter().any(calls_slurm),
                "`run` calls srun, which containers seldom have; it starts once on each node already",
            ),
            (
                scope.has_option("ntasks-per-node") || scope.has_option("ntasks"),
                "with `ntasks` options, Slurm holds the CPUs shown once for each task",
            ),
            (
                scope.real_home == Some(true)
                    && !in_container
                    && scripts.any(|script| script.contains("/sky_workdir")),
                "with `home: real` there is no ~/sky_workdir; scripts start in the workdir",
            ),
            (
                scope.real_home == Some(true)
                    && !in_container
                    && self.task.run.iter().any(|script| script.contains("sky_templates")),
                "with `home: real` there is no ~/sky_templates",
            ),
            (
                !in_container
                    && self.task.storage().iter().any(|own| own.read_only && own.store().is_some()),
                "only a container can keep a task from writing to a store, so `read_only` is ignored",
            ),
            (
                !warns_itself
                    && self.resources.recovery.as_ref().is_some_and(|own| own.signal.is_some()),
                "`timeout_signal` is sent only with `max_restarts_on_timeout`; otherwise use the sbatch option `signal`",
            ),
            (
                scope.has_option("signal") && warns_itself,
                "Slurm sends one warning, so `max_restarts_on_timeout` replaces the sbatch option `signal`; job_recovery's `timeout_signal` names its own",
            ),
        ];
        all.into_iter().filter(|(holds, _)| *holds).map(|(_, words)| words.into()).collect()
    }

    /// Gives the candidate its time, and holds it against the limits. Returns why it could never start.
    pub(super) fn apply_limits(&self, candidate: &mut Candidate) -> Option<Misfit> {
        let Candidate { placement, room, notices, .. } = candidate;
        while self.demand(placement).is_too_dear() && placement.halve() {}
        (placement.time, placement.time_origin) = self.time(placement);
        notices.extend(self.maintenance(placement.time));
        let full = self.demand(placement).narrow(room);
        candidate.is_at_limit = full.is_some();
        notices.extend(full);
        // Options can ask for what the placement does not show, and Slurm may shorten to `time-min`.
        let is_understated =
            ["gpus", "gpus-per-node", "gpus-per-task"].iter().any(|own| self.scope.has_option(own));
        let least = self.scope.option("time-min").and_then(|time| time.parse().ok());
        let asked = Placement { time: least.or(placement.time), ..placement.clone() };
        self.demand(&asked).obstacle().filter(|_| placement.gpu.is_some() || !is_understated)
    }

    pub(super) fn demand<'a>(&'a self, placement: &'a Placement) -> Demand<'a> {
        Demand { site: self.site, partition: self.partition, placement, terms: self.terms }
    }

    fn time(&self, placement: &Placement) -> (Option<TimeLimit>, String) {
        let longest = self.demand(placement).longest();
        let otherwise = match (self.partition.default_time, &longest) {
            (Some(default), _) => format!("the partition's default of {default} applies"),
            (None, Some((most, whose))) => format!("{most} applies: {whose}"),
            (None, None) if self.terms.is_hidden && self.partition.qos.is_some() => {
                "the partition's QOS may set a short one, which the site does not show; --time makes sure".into()
            }
            (None, None) if self.terms.is_hidden => {
                "the partition sets no limit, and the site does not show your own".into()
            }
            (None, None) => "the partition sets no limit".into(),
        };
        match (&self.scope.time, longest) {
            _ if self.scope.omits("time") => (None, otherwise),
            (Some(time), _) if time.limit.is_some() => {
                (time.limit, format!("from {}", time.origin))
            }
            (None, Some((most, whose))) => (Some(most), format!("{whose}; --time changes it")),
            _ => (None, otherwise),
        }
    }

    fn maintenance(&self, time: Option<TimeLimit>) -> Option<String> {
        let window = self.site.maintenance_within(time)?;
        Some(format!(
            "maintenance ({}) begins in {}; pass a shorter --time, or the job may wait until it is over",
            window.name,
            text::duration(window.starts_at - self.site.now)
        ))
    }
}
