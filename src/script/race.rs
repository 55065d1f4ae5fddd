//! The files by which a batch job waits to hear whether it has won its race.

use super::blueprint::body;
use crate::base::shell::{assign, quote};

/// What is submitted in the place of the batch script, below the submission's directory.
pub const RACE_SCRIPT: &str = "race/batch.sh";

/// Added to the name of a record, which hides it from a search until its job has won.
pub const RACING: &str = ".racing";

/// Shell text that writes `RACE_SCRIPT` in `dir`. `void` is the file that would show it to be given up.
pub fn enter_race(dir: &str, batch_script: &str, void: &str) -> String {
    let gate = format!(
        "#!/bin/bash\n{}{}{}",
        assign("race", &format!("{dir}/race")),
        assign("void", void),
        body(part!("race"))
    );
    format!(
        "umask 077 && cd {} && mkdir -p race && {{ printf %s {} && cat {batch_script}; }} >{RACE_SCRIPT} || exit\n",
        quote(dir),
        quote(&gate)
    )
}

/// Shell text that lets the job in `dir` go on, after `first`. It has the section `passed` once the job has seen that.
pub fn grant_race(dir: &str, first: &str) -> String {
    format!(
        "umask 077 && cd {} || exit\nif [[ ! -e race/won ]]; then\n{first}\n\
         for file in *{RACING}; do [[ ! -e $file ]] || mv \"$file\" \"${{file%{RACING}}}\" || exit; done\n\
         : >race/won || exit\nfi\ntrue <race/ && for file in race/passed-*; do [[ ! -e $file ]] || section passed; done",
        quote(dir)
    )
}
