//! The files of one ssh session, which a node's session host runs, or else a relay itself.

use crate::base::shell;
use crate::base::shell::{export, quote};
use crate::model::slurm::details::JobDetails;

pub enum Program {
    Shell,
    /// For the user's own shell, as sshd runs it.
    Command(String),
    Sftp,
    /// Shell text that runs as a job's script does.
    Script(String),
}

pub struct Terminal {
    pub name: String,
    pub columns: u32,
    pub rows: u32,
}

pub struct Session {
    pub program: Program,
    pub terminal: Option<Terminal>,
    /// Shell text that sets variables, and may change the directory.
    pub environment: String,
}

const TOOLS: &str =
    "$TOW_DOOR/tools:$PATH:/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh";
const ENTER: &str = ". \"$TOW_HOLD/enter.sh\"\n";
const BEST_SHELL: &str = "$(command -v bash || command -v sh)";

/// A line that finds one of the node's own programs, or ends the session.
fn find(program: &str, instead: &str) -> String {
    format!(
        "tool=$(PATH={TOOLS}; command -v {program}) || {{ echo 'tow: the node has no `{program}`; {instead}' >&2; exit 127; }}\n"
    )
}

/// A line that enters a directory, which may start with `~`.
pub fn change_directory(path: &str) -> String {
    let word = match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'))
    {
        Some(rest) => format!("\"$HOME\"{}", quote(rest)),
        None => quote(path).into(),
    };
    format!(
        "cd -- {word} 2>/dev/null || {{ echo 'tow: cannot enter the directory' {word} >&2; exit 1; }}\n"
    )
}

/// A line that has an allocation's node see these files, which were just sent. Empty if there are none.
pub fn notice<'a>(paths: impl Iterator<Item = &'a String>) -> String {
    let paths = shell::join(paths);
    if paths.is_empty() { paths } else { format!("tow_notice {paths} 2>/dev/null\n") }
}

/// The `environment` of a plain session on that node of a job. A missing directory keeps nobody out.
pub fn beside_job(job: &JobDetails, node: u32, dir: &str) -> String {
    format!(
        "tow_join_job {} {} {node}\ncd -- {2} 2>/dev/null || {{ echo 'tow: cannot enter the directory' {2} >&2; cd; }}\n",
        shell::join([&job.name, &job.node_list]),
        job.node_count,
        quote(dir)
    )
}

/// The `environment` that gives a session the variables of one rank of a managed job.
pub fn as_managed_task(rank: u32) -> String {
    format!(
        "tow_node=$TOW_RANK TOW_RANK={rank}\n. \"$TOW_HOLD/jobs/1/env.sh\"\nTOW_RANK=$tow_node\nexport SKYPILOT_INTERNAL_JOB_ID=1\n"
    )
}

impl Session {
    /// For a relay on an allocation's node. Each of these scripts runs in the session's directory.
    pub fn script(&self) -> String {
        self.write_files(ENTER, &self.environment) + " && open_session"
    }

    /// For a relay on that node of a managed job, which has a session host only once one is wanted.
    pub fn managed_script(&self, node: u32, rank_pid: Option<u32>) -> String {
        format!(
            "{}{}wake_sessions {node} {} {} && {} && open_managed_session {}",
            part!("session_tools"),
            part!("managed_session"),
            quote(part!("sessions")),
            if self.terminal.is_some() { "script" } else { "" },
            self.write_files(ENTER, &self.environment),
            rank_pid.unwrap_or(0)
        )
    }

    /// For a relay that starts the session itself, outside any container.
    pub fn plain_script(&self) -> String {
        let before = concat!(part!("inherit"), part!("plain_session"));
        let environment = format!("{before}{}tow_restore_shell\n", self.environment);
        self.write_files(". \"$TOW_JOB/env.sh\"\n", &environment) + " && open_plain_session"
    }

    /// `enter` is a line that reads the `environment` from env.sh.
    fn write_files(&self, enter: &str, environment: &str) -> String {
        // Only bash can hand on the profile's functions, such as `module`.
        let shell = format!("exec \"{BEST_SHELL}\" -c '{enter}exec \"$SHELL\" \"$@\"' -");
        let run = match &self.program {
            Program::Shell => format!("{shell}\n"),
            Program::Command(text) => format!("{shell} -c {}\n", quote(text)),
            Program::Sftp => {
                format!("{enter}{}exec \"$tool\"\n", find("sftp-server", "use rsync or scp -O"))
            }
            Program::Script(text) => {
                let script = format!("{enter}{text}");
                format!("TOW_PHASE=run exec \"{BEST_SHELL}\" -c {} 3>/dev/null\n", quote(&script))
            }
        };
        let mut environment =
            format!("unset SKYPILOT_INTERNAL_JOB_ID\nrm -f \"$TOW_JOB/env.sh\"\n{environment}");
        let start = match &self.terminal {
            None => run,
            Some(Terminal { name, columns, rows }) => {
                environment.insert_str(0, &export("TERM", name));
                let inner = format!(
                    "SHELL=$TOW_SHELL\ntty >\"$TOW_JOB/tty\"\nstty echo; {{ stty cols {columns} rows {rows}; stty iutf8; }} 2>/dev/null\n{run}"
                );
                let script = shell::join(["-qfec", &inner, "/dev/null"]);
                let found = find("script", "a terminal needs util-linux");
                format!("{found}TOW_SHELL=${{SHELL:-}} SHELL=/bin/sh exec \"$tool\" {script}\n")
            }
        };
        format!(
            "printf %s {} >env.sh && printf %s {} >start.sh",
            quote(&environment),
            quote(&start)
        )
    }
}
