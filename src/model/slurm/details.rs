//! All that is needed to show, enter or read any Slurm job, whoever submitted it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::hostlist;
use super::job::time;
use crate::base::error::{Error, Result};

/// Names and paths may hold anything that can be typed, so control characters end the fields and the rows.
const FIELD_END: char = '\x1f';
const ROW_END: char = '\x1e';

/// The fields of a row as squeue names them, and as sacct does. Where sacct has none, `JobIDRaw` keeps the place.
const FIELDS: [(&str, &str); 20] = [
    ("JobArrayID", "JobID"),
    ("JobID", "JobIDRaw"),
    ("UserID", "UID"),
    ("UserName", "User"),
    ("State", "State"),
    ("Partition", "Partition"),
    ("NodeList", "NodeList"),
    ("NumNodes", "NNodes"),
    ("SubmitTime", "Submit"),
    ("StartTime", "Start"),
    ("EndTime", "End"),
    ("tres-alloc", "AllocTRES"),
    ("Name", "JobName"),
    ("WorkDir", "WorkDir"),
    ("Reason", "Reason"),
    ("BatchFlag", ""),
    ("BatchHost", ""),
    ("RestartCnt", ""),
    ("STDOUT", "StdOut"),
    ("STDERR", "StdErr"),
];

/// What Slurm puts for `%a` in a job that is no array's.
const NO_INDEX: &str = "4294967294";
/// The highest that Slurm's `MaxArraySize` can allow.
const MAX_INDEX: u32 = 4_000_000;

/// `12`, an array's member `12_3` or some of them `12_[3-6]`, or a heterogeneous job's part `12+1`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct JobId(String);

impl TryFrom<String> for JobId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_number =
            |part: &str| part.bytes().all(|c| c.is_ascii_digit()) && part.parse::<u32>().is_ok();
        let (whole, part) = text.split_once(['_', '+']).unwrap_or((&text, "0"));
        let id = Self(text.clone());
        if is_number(whole) && !whole.starts_with('0') {
            if is_number(part) || id.ranges().is_some() {
                return Ok(id);
            } else if part.starts_with('[') {
                return Err(Error::usage(format!(
                    "`{text}` does not list an array's members in full"
                ))
                .hint(format!(
                    "SITE:{whole} names the whole array, and SITE:{whole}_[3-6,9] some of it"
                )));
            }
        }
        Err(Error::usage(format!("`{text}` is not the id of one Slurm job")).hint(
            "write SITE:12, or SITE:12_3 for an array's member; `tow status --all` lists them",
        ))
    }
}

impl JobId {
    /// The first index, the last and the step of each range in `12_[1,3-9:2%4]`.
    fn ranges(&self) -> Option<Vec<(u32, u32, u32)>> {
        let list = self.0.split_once("_[")?.1.strip_suffix(']')?;
        let range = |text: &str| {
            let (ends, step) = text.split_once(':').unwrap_or((text, "1"));
            let (first, last) = ends.split_once('-').unwrap_or((ends, ends));
            let (first, last, step) = (first.parse().ok()?, last.parse().ok()?, step.parse().ok()?);
            (first <= last && last <= MAX_INDEX && step > 0).then_some((first, last, step))
        };
        list.split('%').next()?.split(',').map(range).collect()
    }

    /// For `--jobs`, which takes no ranges. The answer may hold more than this id `covers`.
    pub fn for_query(&self) -> &str {
        self.0.split("_[").next().unwrap_or_default()
    }

    /// Whether it names that job, out of those that Slurm shows `for_query`. Slurm shows all of a
    /// heterogeneous job, whichever part it is asked for.
    pub fn covers(&self, job: &JobDetails) -> bool {
        let Some(ranges) = self.ranges() else { return !self.0.contains('+') || job.id == self.0 };
        let index = job.id.split_once('_').and_then(|(_, index)| index.parse::<u32>().ok());
        index.is_some_and(|index| {
            ranges.iter().any(|&(first, last, step)| {
                (first..=last).contains(&index) && (index - first).is_multiple_of(step)
            })
        })
    }

    /// scancel takes ranges, but neither their steps nor a `%` limit.
    pub fn for_scancel(&self) -> String {
        let Some(ranges) = self.ranges() else { return self.0.clone() };
        let words = ranges.into_iter().flat_map(|(first, last, step)| match step {
            1 if first < last => vec![format!("{first}-{last}")],
            _ => (first..=last).step_by(step as usize).map(|index| index.to_string()).collect(),
        });
        format!("{}_[{}]", self.for_query(), Vec::from_iter(words).join(","))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct JobDetails {
    /// As users write it. An array's queued members may share a row, as `12_[3-9]`.
    pub id: String,
    /// The job's own number, which `srun` needs. An array's last member has the array's.
    pub number: u32,
    pub uid: u32,
    pub user: String,
    /// In Slurm's words.
    pub state: String,
    pub partition: String,
    /// In Slurm's short form.
    pub node_list: String,
    pub node_count: u32,
    pub submitted_at: i64,
    pub started_at: Option<i64>,
    /// While it runs, when its time is up.
    pub ends_at: Option<i64>,
    /// On all its nodes together.
    pub gpus: Option<u32>,
    pub name: String,
    pub workdir: String,
    pub reason: String,
    /// False for one that `srun` or `salloc` made.
    pub is_batch: bool,
    pub head: String,
    pub restarts: u32,
    /// The patterns of `--output` and `--error`. `None` if the accounts do not keep them.
    pub outputs: Option<[String; 2]>,
}

/// For squeue's `--Format`.
pub fn squeue_format() -> String {
    FIELDS.map(|(name, _)| format!("{name}:0{FIELD_END}")).join(",") + &ROW_END.to_string()
}

/// sacct's options for the same rows. Before 24.05, it refuses those `with_outputs`.
pub fn sacct_options(with_outputs: bool) -> String {
    let known = &FIELDS[..FIELDS.len() - if with_outputs { 0 } else { 2 }];
    let names: Vec<_> =
        known.iter().map(|(_, name)| if name.is_empty() { "JobIDRaw" } else { name }).collect();
    format!("--parsable --delimiter={FIELD_END} --format={}", names.join(","))
}

/// Times must be printed as epoch seconds.
pub fn from_squeue(text: &str) -> Vec<JobDetails> {
    text.split(ROW_END).filter_map(|row| JobDetails::parse(row.trim_start())).collect()
}

pub fn from_sacct(text: &str) -> Vec<JobDetails> {
    let without_stand_ins = |job: JobDetails| JobDetails {
        is_batch: true,
        head: job.nodes().into_iter().next().unwrap_or_default(),
        restarts: 0,
        ..job
    };
    text.lines().filter_map(JobDetails::parse).map(without_stand_ins).collect()
}

impl JobDetails {
    fn parse(row: &str) -> Option<Self> {
        let fields: Vec<_> = row.strip_suffix(FIELD_END)?.split(FIELD_END).collect();
        let field = |name| {
            let index = FIELDS.iter().position(|(own, _)| *own == name)?;
            fields.get(index).map(|text| if *text == "(null)" { "" } else { text })
        };
        let number = |name| field(name)?.parse::<u32>().ok();
        let is_in_id = |c: char| c.is_ascii_digit() || "_+[]-,:%.".contains(c);
        let state = field("State")?.split(' ').next()?;
        let has_nodes = !hostlist::expand(field("NodeList")?).is_empty();
        let gpus = field("tres-alloc")?.split(',').find_map(|own| own.strip_prefix("gres/gpu="));
        Some(Self {
            id: field("JobArrayID").filter(|id| id.chars().all(is_in_id))?.into(),
            number: number("JobID")?,
            uid: number("UserID")?,
            user: field("UserName")?.into(),
            state: state.into(),
            partition: field("Partition")?.into(),
            node_list: field("NodeList").filter(|_| has_nodes).unwrap_or_default().into(),
            node_count: number("NumNodes").unwrap_or(1),
            submitted_at: time(field("SubmitTime")?)?,
            started_at: time(field("StartTime")?).filter(|_| has_nodes || state == "COMPLETING"),
            ends_at: time(field("EndTime")?).filter(|_| state != "PENDING"),
            gpus: gpus.and_then(|count| count.parse().ok()),
            name: field("Name")?.into(),
            workdir: field("WorkDir")?.into(),
            reason: field("Reason")?.into(),
            is_batch: field("BatchFlag")? != "0",
            head: field("BatchHost")?.into(),
            restarts: number("RestartCnt").unwrap_or(0),
            outputs: field("STDOUT")
                .zip(field("STDERR"))
                .map(|(out, err)| [out.into(), err.into()]),
        })
    }

    pub fn nodes(&self) -> Vec<String> {
        hostlist::expand(&self.node_list)
    }

    /// The id of its array, or else its own.
    pub fn whole_id(&self) -> &str {
        self.id.split(['_', '+']).next().unwrap_or_default()
    }

    /// The file of its standard output, and that of its errors if it is another.
    pub fn output_files(&self) -> Vec<String> {
        let [output, errors] = self.outputs.clone().unwrap_or_default();
        // Older releases name this file for an array's member too, though it writes to another.
        let is_default =
            output.is_empty() || output == format!("{}/slurm-{}.out", self.workdir, self.number);
        let default = if self.id.contains('_') { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        let errors = Some(errors.as_str()).filter(|own| !own.is_empty() && **own != output);
        let patterns = [if is_default { default } else { &output }].into_iter().chain(errors);
        let mut files: Vec<_> = patterns.map(|pattern| self.file_name(pattern)).collect();
        files.dedup();
        files.retain(|file| file != "/dev/null");
        files
    }

    /// The path that one of sbatch's file name patterns stands for.
    fn file_name(&self, pattern: &str) -> String {
        let name =
            if pattern.contains('\\') { pattern.replace('\\', "") } else { self.fill_in(pattern) };
        if name.starts_with('/') { name } else { format!("{}/{name}", self.workdir) }
    }

    fn fill_in(&self, pattern: &str) -> String {
        let index = self.id.split_once('_').map_or(NO_INDEX, |(_, index)| index);
        let array =
            if index == NO_INDEX { self.number.to_string() } else { self.whole_id().into() };
        let (mut name, mut rest) = (String::new(), pattern);
        while let Some((before, after)) = rest.split_once('%') {
            let from_letter = after.trim_start_matches(|c: char| c.is_ascii_digit());
            let digits = &after[..after.len() - from_letter.len()];
            let width = digits.parse().unwrap_or(0_usize).min(10);
            let padded = |number: &str| format!("{number:0>width$}");
            let value = match from_letter.chars().next() {
                Some('%') => Some("%".into()),
                Some('A') => Some(padded(&array)),
                Some('a') => Some(padded(index)),
                Some('b') => Some(padded(&index[index.len().saturating_sub(1)..])),
                Some('j' | 'J') => Some(padded(&self.number.to_string())),
                Some('n' | 't') => Some(padded("0")),
                Some('N') => self.head.split('.').next().map(String::from),
                Some('s') => Some("batch".into()),
                Some('u') => Some(self.user.clone()),
                Some('x') => Some(self.name.clone()),
                _ => None,
            };
            rest = if value.is_some() { &from_letter[1..] } else { after };
            name = name + before + value.as_deref().unwrap_or("%");
        }
        name + rest
    }
}

/// How many GPUs a job has on one node, by what `scontrol --details show job` prints.
pub fn gpus_on(node: &str, shown: &str) -> Option<u32> {
    shown.lines().map(super::fields).find_map(|fields| {
        let (nodes, gres) = (fields.get("Nodes")?, fields.get("GRES")?);
        hostlist::expand(nodes).iter().find(|own| *own == node)?;
        // Each is `gpu:COUNT(IDX:0,2)`, perhaps with a type before the count.
        let counts = gres.split("gpu:").skip(1).filter_map(|entry| {
            entry.split(['(', ',']).next()?.rsplit(':').next()?.parse::<u16>().ok().map(u32::from)
        });
        Some(counts.sum()).filter(|count| *count > 0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_patterns_become_paths() {
        for (id, outputs, files) in [
            ("15", ["/w/slurm-15.out", ""], "/w/slurm-15.out"),
            ("12_3", ["/w/slurm-15.out", "/w/slurm-15.out"], "/w/slurm-12_3.out"),
            ("12_3", ["/l/%x-%A_%3a.%j", "%u/%N.err"], "/l/fit-12_003.15 /w/me/n1.err"),
            ("15", ["%A.%a.100%%.%q%é%", ""], "/w/15.4294967294.100%.%q%é%"),
            ("15", [r"a\%j", "/dev/null"], "/w/a%j"),
        ] {
            let job = JobDetails {
                id: id.into(),
                number: 15,
                user: "me".into(),
                name: "fit".into(),
                workdir: "/w".into(),
                head: "n1.lab".into(),
                outputs: Some(outputs.map(String::from)),
                ..JobDetails::default()
            };
            assert_eq!(job.output_files().join(" "), files);
        }
    }

    #[test]
    fn only_what_names_one_job_or_array_is_an_id() {
        let is_id = |text: &str| JobId::try_from(text.to_string()).is_ok();
        assert_eq!(["12", "12_0", "12+1"].map(is_id), [true; 3]);
        assert_eq!(["", "0", "12_", "+1", "1,2", "1_[2,...]", "1.0", "-u"].map(is_id), [false; 8]);
    }

    #[test]
    fn some_members_are_named_as_squeue_prints_them() {
        let id = JobId::try_from("12_[1,3-4,6-10:2%2]".to_string()).unwrap();
        let member =
            |index: &u32| JobDetails { id: format!("12_{index}"), ..JobDetails::default() };
        assert_eq!(
            Vec::from_iter((0..13).filter(|index| id.covers(&member(index)))),
            [1, 3, 4, 6, 8, 10]
        );
        assert_eq!((id.for_query(), id.for_scancel().as_str()), ("12", "12_[1,3-4,6,8,10]"));
    }

    #[test]
    fn each_node_has_its_own_gpus() {
        let shown = "JobId=1\n   Nodes=a[1-2] CPU_IDs=0 Mem=1 GRES=gpu:h100:2(IDX:0,2),gpu:l4:1(IDX:3)\n\
                     Nodes=b CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)\n Nodes=c CPU_IDs=0 Mem=1 GRES=\n";
        assert_eq!(["a2", "b", "c"].map(|node| gpus_on(node, shown)), [Some(3), Some(1), None]);
    }
}
