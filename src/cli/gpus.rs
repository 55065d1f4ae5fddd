use std::collections::BTreeMap;

use regex_lite::{Regex, RegexBuilder};

use super::Context;
use super::completions;
use super::output::{self, Output, or_dash};
use super::task_args::given;
use super::terminal::{print, say, warn};
use crate::api;
use crate::api::Words;
use crate::api::views::{GpuView, SiteGpus};
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::gpu::GpuName;
use crate::model::slurm::Memory;
use crate::model::task::{Overrides, Purpose, Resources, Task};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List each site's GPUs, and how many are free now
    List(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// Only GPUs whose name starts with this regular expression, on nodes that have N or more
    #[arg(value_name = "NAME[:N]", add = completions::words(Words::Gpus))]
    filter: Option<String>,
    /// slurm/SITE or slurm/SITE/PARTITION
    #[arg(long, add = completions::words(Words::Infras))]
    infra: Option<String>,
    #[arg(long, hide = true)]
    cloud: Option<String>,
    #[arg(long, hide = true)]
    region: Option<String>,
    #[arg(long, hide = true)]
    zone: Option<String>,
    /// All are listed in any case.
    #[arg(short, long, hide = true)]
    all: bool,
    /// List by partition, with memory and time limits
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    output: Output,
}

/// The argument `NAME[:N]`.
struct Filter<'a> {
    name: &'a str,
    pattern: Regex,
    per_node: u32,
}

impl<'a> Filter<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let wrong = || {
            Error::usage(format!("`{text}` is not NAME or NAME:COUNT"))
                .hint("for example: tow gpus list H100:8")
        };
        let (name, count) = text.split_once(':').unwrap_or((text, "1"));
        let pattern = RegexBuilder::new(&format!("^(?:{name})")).case_insensitive(true).build();
        let pattern = pattern.map_err(|_| wrong())?;
        Ok(Self { name, pattern, per_node: count.parse().map_err(|_| wrong())? })
    }

    fn matches(&self, gpu: &GpuView) -> bool {
        self.pattern.is_match(&gpu.accelerator_name)
            || GpuName::new(&gpu.accelerator_name).distance(&GpuName::new(self.name)).is_some()
    }
}

/// The flags that name a site and partition are spelled as a task's, so they are read as a task's.
fn read_place(fields: Vec<(String, String)>) -> Result<Resources> {
    let mut task = Task::command("");
    Overrides { fields, variables: Vec::new() }.apply(&mut task)?;
    task.prepare(Purpose::Launch, &Default::default()).map_err(|_| {
        Error::usage("Towline lists only Slurm's GPUs").hint("pass --infra slurm, or slurm/SITE")
    })?;
    Ok(task.alternatives.remove(0))
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let typed = args.filter.unwrap_or_default();
    let filter = Filter::parse(&typed)?;
    let wanted = |gpu: &GpuView| filter.matches(gpu);
    let flags = [
        ("infra", args.infra),
        ("cloud", args.cloud),
        ("region", args.region),
        ("zone", args.zone),
    ];
    let place = read_place(given(flags).collect())?;
    let request = api::Gpus {
        site: place.site,
        partition: place.partition,
        per_node: filter.per_node,
        with_partitions: args.verbose,
    };
    let mut sites = Vec::new();
    for api::Site { site: name, found, error } in context.call(request)? {
        if let Some(error) = error {
            warn(format_args!("{name} is left out: {}; see `tow check {name}`", error.summary()));
        }
        let Some(mut site) = found else { continue };
        site.gpus.retain(wanted);
        site.partitions.iter_mut().for_each(|partition| partition.gpus.retain(wanted));
        sites.push((name, site));
    }
    let mut by_gpu: BTreeMap<&str, Vec<&GpuView>> = BTreeMap::new();
    sites
        .iter()
        .flat_map(|(_, site)| &site.gpus)
        .for_each(|gpu| by_gpu.entry(&gpu.accelerator_name).or_default().push(gpu));
    if args.output.is_json() {
        output::json(&by_gpu);
    } else if by_gpu.is_empty() && !typed.is_empty() {
        say(format_args!("No GPU matches {typed}. `tow gpus list` shows all."));
    } else {
        let mut tables: Vec<_> =
            sites.iter().map(|(name, site)| site_table(name, site, args.verbose)).collect();
        tables.extend((sites.len() > 1).then(|| totals_table(&by_gpu)));
        print(tables.join("\n"));
    }
    Ok(0)
}

fn totals_table(by_gpu: &BTreeMap<&str, Vec<&GpuView>>) -> String {
    let row = |(name, gpus): (&&str, &Vec<&GpuView>)| {
        let sum = |count: fn(&GpuView) -> u32| gpus.iter().map(|gpu| count(gpu)).sum();
        let counts = utilization(sum(|gpu| gpu.free), sum(|gpu| gpu.total), sum(|gpu| gpu.usable));
        vec![name.to_string(), counts]
    };
    format!("All sites\n{}", output::table(&["GPU", "UTILIZATION"], by_gpu.iter().map(row)))
}

fn utilization(free: u32, total: u32, usable: u32) -> String {
    let yours = if usable < free { format!(", {usable} usable by you") } else { String::new() };
    format!("{free} of {total} free{yours}")
}

fn site_table(name: &str, site: &SiteGpus, verbose: bool) -> String {
    let title = format!("Site {name}{}", if site.simulated { " (simulated GPUs)" } else { "" });
    if site.gpus.is_empty() {
        return format!("{title}: none\n");
    }
    if !verbose {
        let row = |gpu: &GpuView| {
            let most = gpu.accelerator_count;
            let counts = std::iter::successors(Some(1_u32), |n| n.checked_mul(2))
                .take_while(|n| *n < most)
                .chain([most]);
            vec![
                gpu.accelerator_name.clone(),
                text::list(counts),
                utilization(gpu.free, gpu.total, gpu.usable),
            ]
        };
        return format!(
            "{title}\n{}",
            output::table(
                &["GPU", "REQUESTABLE_QTY_PER_NODE", "UTILIZATION"],
                site.gpus.iter().map(row)
            )
        );
    }
    let rows = site.partitions.iter().flat_map(|partition| {
        let closed = match (partition.state.as_str(), &partition.closed) {
            ("UP", None) => String::new(),
            ("UP", Some(why)) => format!(" ({})", why.trim_start_matches("is ")),
            (state, _) => format!(" ({state})"),
        };
        partition.gpus.iter().map(move |gpu| {
            vec![
                format!(
                    "{}{}{closed}",
                    partition.name,
                    if partition.default { " (default)" } else { "" }
                ),
                gpu.accelerator_name.clone(),
                or_dash(gpu.device_memory.map(|gb| format!("{gb} GB"))),
                gpu.accelerator_count.to_string(),
                gpu.cpu_count.to_string(),
                or_dash(gpu.memory.map(|gib| Memory((gib * 1024.0) as u64))),
                partition.time_limit.clone().unwrap_or("none".into()),
                utilization(gpu.free, gpu.total, gpu.usable),
            ]
        })
    });
    let header = [
        "PARTITION",
        "GPU",
        "GPU_MEMORY",
        "PER_NODE",
        "CPUS",
        "MEMORY",
        "TIME_LIMIT",
        "UTILIZATION",
    ];
    format!("{title}\n{}", output::table(&header, rows))
}
