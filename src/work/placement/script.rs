//! Finds the sites that accept a plain sbatch script. Its own lines say what it needs, so nothing is sized.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Choice, Resize, prefer_real_sites, remedy, table};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::text;
use crate::model::gpu::UNTYPED;
use crate::model::plan::{
    Candidate, Demand, Misfit, PlacedGpu, Placement, Readiness, SiteFacts, Start,
};
use crate::model::sbatch::{self, Script};
use crate::model::settings::{Layer, Scope, Settings, SlurmOption};
use crate::model::slurm::Memory;
use crate::model::slurm::job::Verdict;
use crate::model::task::{GpuRequest, MemoryRequest, Task};
use crate::script::{self, Blueprint};
use crate::site::cluster::RefusalReason;
use crate::site::{Answer, Site, ask_all, none_answered, read_settings};
use crate::work::services::Services;

type Options = BTreeMap<String, SlurmOption>;

impl Services {
    /// Best first, and never empty. `flags` is a task that holds only what the command line says. Each choice has all the
    /// options for sbatch's command line as its scope's `sbatch_options`.
    pub async fn place_script(
        &self,
        (name, text): (&str, &str),
        flags: &Task,
        settings: &Settings,
        caller: &Caller,
    ) -> Result<Vec<Choice>> {
        let only = Vec::from_iter(flags.alternatives[0].site.as_deref());
        let sites = self.sites.list(caller, settings, &only)?;
        let shared = Arc::new((Script::read(text), flags.clone(), settings.clone()));
        let ask = |site: Arc<Site>| {
            let (caller, shared) = (caller.clone(), shared.clone());
            async move { offer(&site, &shared.0, &shared.1, &shared.2, &caller).await }
        };
        let (mut choices, mut refusals, mut silent) = (Vec::new(), Vec::new(), Vec::new());
        for (site, outcome) in ask_all(&sites, ask, |_| None).await.into_iter().map(Answer::outcome)
        {
            match outcome {
                Ok(choice) => choices.push(choice),
                Err(error) if error.kind == Kind::NoFit => refusals.push((site, error)),
                Err(error) => silent.push((site, error)),
            }
        }
        prefer_real_sites(&mut choices);
        choices.sort_by_key(|choice| choice.start);
        if choices.is_empty() && refusals.is_empty() {
            return Err(none_answered(silent));
        } else if choices.is_empty() {
            let all = refusals.iter().chain(&silent);
            return Err(Error::new(format!("no site accepts {name}"))
                .kind(Kind::NoFit)
                .details(all.map(|(site, error)| format!("{site}: {}", error.summary())))
                .hint("change its #SBATCH lines, or override them with --partition, --account, --qos, --time, --gpus or --memory; `tow gpus list -v` and `tow check` show what each site has"));
        }
        let refused = refusals.iter().map(|(site, error)| Misfit::refused(site, error));
        let misfits: Vec<_> = refused.collect();
        if choices.len() + misfits.len() > 1 {
            caller.note(table(&choices, &misfits));
        }
        caller.warn_all(
            silent.iter().map(|(site, e)| format!("{site} is passed over: {}", e.summary())),
        );
        caller.warn_all(choices[0].candidate.notices.clone());
        Ok(choices)
    }

    /// For a retry: what a script asks for with new flags, and as it is now. A line that was edited beats an earlier flag.
    pub async fn refit_script(
        &self,
        site: &Arc<Site>,
        (before, script): (&Script, &Script),
        blueprint: &Blueprint,
        resize: &Resize,
        caller: &Caller,
    ) -> Result<(Placement, Blueprint)> {
        let is_edited = |name: &str| script.has(name) && before.option(name) != script.option(name);
        let mut earlier = Layer::default();
        for (name, value) in blueprint.options() {
            if !is_edited(name) && !sbatch::rivals(name).iter().any(|rival| is_edited(rival)) {
                let value = value.clone().map_or(SlurmOption::Flag, SlurmOption::Value);
                earlier.global.sbatch_options.insert(name.clone(), value);
            }
        }
        let mut flags = Task { name: None, settings: vec![earlier], ..Task::command("") };
        resize.overrides.apply(&mut flags)?;
        let settings =
            Settings { task: flags.settings.clone(), ..read_settings(&self.paths, caller)? };
        let unchanged = |error: Error| error.details(["so nothing was changed"]);
        let choice = offer(site, script, &flags, &settings, caller).await.map_err(unchanged)?;
        caller.warn_all(choice.candidate.notices.clone());
        caller.note(choice.describe("The script"));
        Ok((choice.candidate.placement, Blueprint::of_script(&choice.candidate.scope)))
    }
}

/// A refusal has the kind `NoFit`.
async fn offer(
    site: &Arc<Site>,
    script: &Script,
    flags: &Task,
    settings: &Settings,
    caller: &Caller,
) -> Result<Choice> {
    let facts = Arc::new(site.facts(caller).await?);
    let partition = flags.alternatives[0].partition.as_deref().or(script.option("partition"));
    let mut scope = settings.resolve(&site.name, partition);
    let stated = Settings { files: Vec::new(), task: settings.task.clone() };
    let mut options = of_scope(&stated.resolve(&site.name, partition), script);
    for (name, value) in of_flags(flags, script, &facts, &scope)? {
        options.retain(|own, _| !sbatch::rivals(&name).contains(&own.as_str()));
        options.insert(name, value);
    }
    // The settings files only fill in what the script leaves open.
    for (name, value) in of_scope(&scope, script) {
        let is_set = |name: &str| script.has(name) || options.contains_key(name);
        if !is_set(&name) && !sbatch::rivals(&name).iter().any(|rival| is_set(rival)) {
            options.insert(name, value);
        }
    }
    options.retain(|_, value| *value != SlurmOption::Off);
    let names: Vec<_> = options.keys().map(String::as_str).collect();
    let arguments = script.arguments(&names, script::sbatch_options(&options).collect());
    // The command line and the script together, as one script.
    let lines = arguments.iter().take_while(|word| *word != ":");
    let lines =
        lines.map(|word| format!("#SBATCH {}\n", crate::base::shell::directive_value(word)));
    let whole = Script::read(&lines.collect::<String>());
    let (verdict, at_limit) =
        match site.would_accept_as_typed(caller, &facts.base(&scope)?, &arguments).await {
            Ok(verdict) => (verdict, false),
            Err(own) if own.reason == RefusalReason::TooMany => (Verdict::default(), true),
            Err(own) if own.error.kind == Kind::Failed => {
                let stated = ["account", "qos", "partition"].map(|name| whole.option(name));
                let names = remedy::unknown_name(&facts, stated)
                    .map(|(flag, names)| format!("its --{flag} may be one of: {names}"));
                return Err(own.error.kind(Kind::NoFit).details(names));
            }
            Err(own) => return Err(own.error),
        };
    let placement = placement(&site.name, &whole, verdict.partition.as_deref());
    let obstacle = obstacle(&facts, &whole, &placement);
    let start = match &obstacle {
        Some(_) => Start::Doubtful,
        None if at_limit => Start::AtLimit,
        None => Start::judge(Readiness::Now, true, &verdict, facts.now),
    };
    (scope.sbatch_options, scope.real_home, scope.node_workdirs) = (options, Some(true), None);
    let mut candidate = Candidate::as_given(placement, scope);
    candidate
        .notices
        .extend(obstacle.map(|own| format!("it may never start: {}", own.with_hint())));
    Ok(Choice { start, ..Choice::new(candidate, site, &facts) })
}

fn of_scope(scope: &Scope, script: &Script) -> Options {
    let for_cpus = scope.cpu_partition.as_ref().filter(|_| script.gpus().is_none());
    let named = [
        ("partition", for_cpus.or(scope.partition.as_ref()).cloned()),
        ("account", scope.account.clone()),
        ("qos", scope.qos.clone()),
        ("time", scope.time.as_ref().and_then(|time| time.limit).map(|limit| limit.to_string())),
    ];
    scope.sbatch_options.clone().into_iter().chain(with_values(named)).collect()
}

fn with_values<const N: usize>(all: [(&str, Option<String>); N]) -> Options {
    let given =
        |(name, value): (&str, Option<String>)| Some((name.into(), SlurmOption::Value(value?)));
    all.into_iter().filter_map(given).collect()
}

fn of_flags(flags: &Task, script: &Script, facts: &SiteFacts, scope: &Scope) -> Result<Options> {
    let asked = &flags.alternatives[0];
    let gpu = asked.gpu.as_ref().map(|gpu| gpu_options(gpu, script, facts, scope)).transpose()?;
    let megabytes = |memory: Memory| format!("{}M", memory.0);
    let (memory, per_cpu) = match asked.memory {
        Some(MemoryRequest::Exactly(all) | MemoryRequest::AtLeast(all)) => (Some(all), None),
        Some(MemoryRequest::PerCpu(each)) => (None, Some(each)),
        Some(MemoryRequest::SiteDefault) | None => (None, None),
    };
    let mut options = with_values([
        ("job-name", flags.name.clone()),
        ("partition", asked.partition.clone()),
        ("nodes", flags.num_nodes.map(|count| count.to_string())),
        ("cpus-per-task", asked.cpus.map(|cpus| cpus.count.to_string())),
        ("mem", memory.map(megabytes)),
        ("mem-per-cpu", per_cpu.map(megabytes)),
    ]);
    options.extend(gpu.unwrap_or_default());
    Ok(options)
}

/// Asks for the site's closest model, under the site's own name for it.
fn gpu_options(
    gpu: &GpuRequest,
    script: &Script,
    facts: &SiteFacts,
    scope: &Scope,
) -> Result<Options> {
    let offers = facts.catalog.offers(scope);
    let fitting = offers.iter().filter_map(|offer| Some((gpu.distance(&offer.name)?, offer)));
    let Some((_, offer)) =
        fitting.min_by_key(|(distance, offer)| (*distance, offer.total < gpu.count))
    else {
        let models: indexmap::IndexSet<_> = offers.iter().map(|offer| offer.name.shown()).collect();
        let has = if models.is_empty() { "no GPUs".into() } else { text::list(models) };
        return Err(Error::new(format!("it has {has}, not {}", gpu.name)).kind(Kind::NoFit));
    };
    let kind = offer.gres_type.map(|name| format!("{name}:")).unwrap_or_default();
    let gres = script
        .other_gres()
        .into_iter()
        .map(String::from)
        .chain([format!("gpu:{kind}{}", gpu.count)]);
    Ok(with_values([
        ("gres", Some(Vec::from_iter(gres).join(","))),
        ("constraint", offer.feature.map(String::from)),
    ]))
}

/// The least that it asks of each node, for listings and for the site's limits.
fn placement(site: &str, script: &Script, partition: Option<&str>) -> Placement {
    let gpu = script.gpus().map(|gpus| {
        let name = gpus.gres_type.as_ref().map_or(UNTYPED.into(), |name| name.to_uppercase());
        let (model, gres_type, count) = (name.clone(), gpus.gres_type, gpus.count);
        PlacedGpu { name, model, gres_type, constraint: None, count, other_nodes: Vec::new() }
    });
    // Slurm may spread `ntasks` over any number of nodes.
    let tasks = if script.has("nodes") {
        script.tasks_per_node()
    } else {
        script.count("ntasks-per-node").unwrap_or(1)
    };
    let time = script.option("time").and_then(|limit| limit.parse().ok());
    Placement {
        site: site.into(),
        partition: partition.or(script.option("partition")).unwrap_or_default().into(),
        nodes: script.nodes(),
        gpu,
        cpus: Some(script.count("cpus-per-task").unwrap_or(1).saturating_mul(tasks)),
        memory: script.memory(),
        time,
        time_origin: if time.is_some() { "as asked" } else { "the site's default applies" }.into(),
        ..Placement::default()
    }
}

/// sbatch also accepts a job that a limit will hold back for ever.
fn obstacle(site: &SiteFacts, script: &Script, placement: &Placement) -> Option<Misfit> {
    let partition = site.catalog.partitions.iter().find(|own| own.name == placement.partition)?;
    let [account, qos] = ["account", "qos"].map(|name| script.option(name).map(String::from));
    let terms = &site.terms(partition, &Scope { account, qos, ..Scope::default() });
    Demand { site, partition, placement, terms }.obstacle()
}
