//! Records as they are found on a cluster. Anything there may have written them, so each is checked
//! before it reaches a path, a configuration file or the database.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{AllocationRecord, JobRecord, LaunchRecord, PoolLink, PoolVersion, RunRecord};
use crate::base::error::{Error, Result};
use crate::base::shell::is_identifier;
use crate::base::timing::is_time;
use crate::model::name::is_name;
use crate::model::plan::Placement;
use crate::model::task::{MAX_NODES, MOST_JOBS, MOST_WORKERS};
use crate::script::protocol::MAX_COUNT;
use crate::script::{FORMAT, layout};

const MAX_GPUS_PER_NODE: u32 = 10_000;

fn is_hex(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether `path` is absolute and ends in `tail`.
fn is_path(path: &str, tail: &str) -> bool {
    path.starts_with('/') && path.ends_with(tail) && !path.contains(char::is_control)
}

fn is_placement(placement: &Placement) -> bool {
    (1..=MAX_NODES).contains(&placement.nodes) && placement.gpus_per_node() <= MAX_GPUS_PER_NODE
}

/// Names the first field that is not as it must be.
fn require<const N: usize>(fields: [(&str, bool); N]) -> Result<()> {
    match fields.into_iter().find(|(_, holds)| !holds) {
        Some((field, _)) => {
            Err(Error::new(format!("its record is damaged: `{field}` is not valid")))
        }
        None => Ok(()),
    }
}

fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    // The parser's own words would repeat the file's text.
    let damaged = |_| Error::new("its record is damaged");
    if serde_json::from_slice::<Versioned>(bytes).map_err(damaged)?.format > FORMAT {
        return Err(Error::new("only a newer tow can read its record"));
    }
    serde_json::from_slice(bytes).map_err(damaged)
}

/// The `record.json` that was found in the directory `hold_dir`. What only concerns the computer
/// that wrote it, or is learned from Slurm, is left out.
pub fn allocation(bytes: &[u8], hold_dir: &str) -> Result<AllocationRecord> {
    #[derive(Deserialize)]
    struct File {
        allocation: AllocationRecord,
    }
    let found = parse::<File>(bytes)?.allocation;
    let recipe = &found.recipe;
    let meshed: u64 = found.meshes.values().copied().map(u64::from).sum();
    require([
        ("name", is_name(&found.name)),
        ("id", is_name(&found.id)),
        ("dir", is_path(&found.dir, &layout::allocation("", &found.id))),
        (
            "hold",
            found.hold < MAX_COUNT
                && hold_dir
                    .ends_with(layout::Hold::new(&format!("/{}", found.id), found.hold).dir()),
        ),
        ("placement", is_placement(&found.placement)),
        (
            "meshes",
            meshed <= found.placement.nodes.into() && found.meshes.values().all(|size| *size > 0),
        ),
        (
            "recipe",
            recipe
                .variables
                .iter()
                .map(|(name, _)| name)
                .chain(&recipe.secrets)
                .all(|name| is_identifier(name)),
        ),
        ("launched_at", is_time(found.launched_at)),
    ])?;
    Ok(AllocationRecord {
        id: found.id,
        name: found.name,
        dir: found.dir,
        hold: found.hold,
        placement: found.placement,
        volumes: found.volumes,
        real_home: found.real_home,
        blueprint: found.blueprint,
        recipe: super::records::Recipe { trees: Vec::new(), ..found.recipe },
        autostop: found.autostop,
        meshes: found.meshes,
        has_workers: found.has_workers,
        user: found.user,
        launched_at: found.launched_at,
        ..AllocationRecord::default()
    })
}

/// A `job.json` of this allocation, as the job was when it was submitted.
pub fn job(bytes: &[u8], of: &AllocationRecord) -> Result<JobRecord> {
    #[derive(Deserialize)]
    struct File {
        job: JobRecord,
    }
    let found = parse::<File>(bytes)?.job;
    require([
        ("id", (1..MAX_COUNT).contains(&found.id)),
        ("hold", found.hold <= of.hold),
        ("nodes", found.ranks() <= MAX_NODES),
        ("submitted_at", is_time(found.submitted_at)),
    ])?;
    Ok(JobRecord {
        id: found.id,
        hold: found.hold,
        name: found.name,
        user: found.user,
        nodes: found.nodes,
        gpus: found.gpus,
        git_commit: found.git_commit,
        submitted_at: found.submitted_at,
        points: found.points,
        keeps_daemons: found.keeps_daemons,
        ..JobRecord::default()
    })
}

fn is_pool(pool: &PoolLink, launch: &LaunchRecord) -> bool {
    let is_home = |(first, token): (&str, &str)| first.parse::<u32>().is_ok() && is_hex(token);
    let is_version = |version: &PoolVersion| {
        launch.jobs == MOST_WORKERS
            && version.size.most <= MOST_WORKERS
            && version.number < MAX_COUNT
            && is_time(version.applied_at)
    };
    pool.home.split_once('-').is_some_and(is_home)
        && pool.name.as_deref().is_none_or(is_name)
        && pool.version.as_ref().is_none_or(is_version)
        && launch.stages.len() == 1
}

/// A `launch.json`. Its runs are parsed as they are asked for, since there may be many.
#[derive(Deserialize)]
pub struct Launch<'a> {
    /// The site's name on the computer that wrote it.
    site: String,
    /// It has one target: a cluster has no say in what is done on another.
    pub launch: LaunchRecord,
    #[serde(borrow)]
    runs: Vec<&'a RawValue>,
}

/// The `launch.json` that was found in the directory `dir`.
pub fn launch<'a>(bytes: &'a [u8], dir: &str) -> Result<Launch<'a>> {
    let mut found = parse::<Launch<'_>>(bytes)?;
    found.launch.targets.retain(|target| target.site == found.site);
    found.launch.cleaned.clear();
    found.launch.depends_on.clear();
    // These name directories of the computer that wrote it.
    for target in &mut found.launch.targets {
        let stages = target.stages.iter_mut().chain(target.revisions.values_mut());
        stages.for_each(|stage| stage.sources.clear());
    }
    let launch = &found.launch;
    let is_target = |target: &super::TargetRecord| {
        is_path(&target.root, "/.towline")
            && target.stages.len() == launch.stages.len()
            && target.scripts().all(|(_, stage)| is_placement(&stage.placement))
            && target.snapshots().into_iter().chain(target.revisions.keys()).all(|own| is_hex(own))
    };
    require([
        ("token", is_hex(&launch.token) && dir.ends_with(&format!("/{}", launch.dir_name()))),
        ("id", launch.id.max(launch.first) < MAX_COUNT),
        ("jobs", (1..=MOST_JOBS).contains(&launch.jobs)),
        ("stages", !launch.stages.is_empty() && (launch.jobs == 1 || launch.stages.len() == 1)),
        ("targets", launch.targets.len() == 1 && is_target(&launch.targets[0])),
        ("pool", launch.pool.as_ref().is_none_or(|pool| is_pool(pool, launch))),
        ("secrets", launch.secrets.iter().all(|name| is_identifier(name))),
    ])?;
    let mut seen = std::collections::HashSet::new();
    for run in found.runs() {
        require([("runs", run.map(|run| seen.insert((run.job, run.task)))?)])?;
    }
    require([("runs", !seen.is_empty() && seen.len() % launch.stages.len() == 0)])?;
    Ok(found)
}

impl Launch<'_> {
    pub fn runs(&self) -> impl Iterator<Item = Result<RunRecord>> {
        let launch = &self.launch;
        self.runs.iter().map(move |text| {
            let run: RunRecord = serde_json::from_str(text.get())
                .map_err(|_| Error::new("its record is damaged"))?;
            let times = [run.started_at, run.ended_at, Some(run.submitted_at)];
            require([
                (
                    "job",
                    run.launch == launch.id
                        && (launch.id..launch.id + launch.jobs).contains(&run.job),
                ),
                ("jobs", run.jobs == launch.jobs),
                (
                    "in_pool",
                    run.as_member().is_some() == launch.has_members()
                        && run.as_worker().is_some() == launch.version().is_some()
                        && run.as_worker().is_none_or(|own| own.setbacks < MAX_COUNT),
                ),
                ("task", run.task < run.tasks && run.tasks as usize == launch.stages.len()),
                ("parameters", run.parameters.iter().all(|(name, _)| is_identifier(name))),
                ("attempt", run.attempt.max(run.recoveries) < MAX_COUNT),
                ("submitted_at", times.into_iter().flatten().all(is_time)),
            ])?;
            Ok(run)
        })
    }
}
