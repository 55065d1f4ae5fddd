//! What a GPU's name says about it, and whether one name satisfies another.

/// Shown name, maker, memory sizes in GB, and other spellings without separators.
type Model = (&'static str, &'static str, &'static [u32], &'static [&'static str]);

#[rustfmt::skip]
const MODELS: &[Model] = &[
    ("GB300", "nvidia", &[288], &[]), ("GB200", "nvidia", &[186, 192], &[]),
    ("B300", "nvidia", &[288], &[]), ("B200", "nvidia", &[180, 192], &[]),
    ("B100", "nvidia", &[192], &[]), ("GH200", "nvidia", &[96, 144], &[]),
    ("H200", "nvidia", &[141], &[]), ("H100", "nvidia", &[80, 94], &[]),
    ("H800", "nvidia", &[80], &[]), ("H20", "nvidia", &[96], &[]),
    ("A100", "nvidia", &[40, 80], &[]), ("A800", "nvidia", &[40, 80], &[]),
    ("A10G", "nvidia", &[24], &[]), ("A10", "nvidia", &[24], &[]), ("A16", "nvidia", &[16], &[]),
    ("A30", "nvidia", &[24], &[]), ("A40", "nvidia", &[48], &[]),
    ("L40S", "nvidia", &[48], &[]), ("L40", "nvidia", &[48], &[]), ("L4", "nvidia", &[24], &[]),
    ("RTXPRO6000", "nvidia", &[96], &["pro6000"]),
    ("RTX6000-Ada", "nvidia", &[48], &["6000ada"]),
    ("RTX6000", "nvidia", &[24], &[]), ("RTX8000", "nvidia", &[48], &[]),
    ("A6000", "nvidia", &[48], &["rtxa6000"]), ("A5000", "nvidia", &[24], &["rtxa5000"]),
    ("A4000", "nvidia", &[16], &["rtxa4000"]),
    ("RTX5090", "nvidia", &[32], &["5090"]), ("RTX4090", "nvidia", &[24], &["4090"]),
    ("RTX3090", "nvidia", &[24], &["3090"]), ("RTX2080Ti", "nvidia", &[11], &["2080ti"]),
    ("GTX1080Ti", "nvidia", &[11], &["1080ti"]),
    ("V100", "nvidia", &[16, 32], &["v100s"]), ("P100", "nvidia", &[12, 16], &[]),
    ("P40", "nvidia", &[24], &[]), ("P4000", "nvidia", &[8], &[]), ("P4", "nvidia", &[8], &[]),
    ("T4g", "nvidia", &[16], &[]), ("T4", "nvidia", &[16], &[]),
    ("K80", "nvidia", &[12], &[]), ("M60", "nvidia", &[8], &[]),
    ("MI355X", "amd", &[288], &["mi355"]), ("MI325X", "amd", &[256], &["mi325"]),
    ("MI300X", "amd", &[192], &[]), ("MI300A", "amd", &[128], &[]),
    // Slurm counts each of an MI250's two dies as a device.
    ("MI250", "amd", &[64], &["mi250x"]), ("MI210", "amd", &[64], &[]), ("MI100", "amd", &[32], &[]),
    ("Gaudi2", "intel", &[96], &["hl225"]),
];

pub fn known_models() -> impl Iterator<Item = &'static str> {
    MODELS.iter().map(|model| model.0)
}

/// What untyped GPUs are called when nothing tells their model.
pub const UNTYPED: &str = "GPU";

pub const MAKERS: [&str; 3] = ["nvidia", "amd", "intel"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuName {
    /// Lower case, split at separators, without the maker.
    words: Vec<String>,
    model: Option<&'static Model>,
    stated_gb: Option<u32>,
    /// A part of a card (MIG), such as `1g.10gb`.
    slice: bool,
    raw: String,
}

impl GpuName {
    pub fn new(raw: &str) -> Self {
        let lower = raw.to_lowercase();
        let words: Vec<String> = (lower.split(|c: char| !c.is_alphanumeric()))
            .filter(|word| !word.is_empty())
            .skip_while(|word| (MAKERS.contains(word) || *word == "tesla") && *word != lower)
            .map(String::from)
            .collect();
        let model = find_model(&words);
        let sizes = model.map_or(&[][..], |model| model.2);
        let stated_gb = words.iter().rev().find_map(|word| {
            let bare = word.parse().ok().filter(|gb| sizes.contains(gb));
            bare.or_else(|| word.strip_suffix("gb").or(word.strip_suffix('g'))?.parse().ok())
        });
        let profile = words.iter().any(|word| is_profile(word) || word == "mig");
        let fraction = stated_gb.zip(sizes.first()).is_some_and(|(gb, least)| gb * 2 <= *least);
        // A GH200's name gives the memory of its CPU, and an H100 NVL's gives none.
        let stated_gb = match model.map(|model| model.0) {
            Some("GH200") => stated_gb.filter(|gb| sizes.contains(gb)),
            Some("H100") if words.iter().any(|word| word == "nvl") => stated_gb.or(Some(94)),
            _ => stated_gb,
        };
        Self { words, model, stated_gb, slice: profile || fraction, raw: raw.into() }
    }

    pub fn raw(&self) -> &str {
        &self.raw
    }

    pub fn is_known_model(&self) -> bool {
        self.model.is_some()
    }

    /// The name in listings, which is also a name to ask for.
    pub fn shown(&self) -> String {
        match (self.model.map(|model| model.0), self.stated_gb) {
            (None, _) => self.raw.to_uppercase(),
            _ if self.slice => self.words.join("-").to_uppercase().replace("G-", "G."),
            (Some(name @ ("H100" | "A100")), Some(80)) => format!("{name}-80GB"),
            (Some("V100"), Some(32)) => "V100-32GB".into(),
            (Some(name), _) => name.into(),
        }
    }

    /// The shown name, with any memory that the site's name tells and it does not.
    pub fn described(&self) -> String {
        match (self.shown(), self.stated_gb) {
            (shown, Some(gb)) if !shown.ends_with("GB") => format!("{shown} ({gb} GB)"),
            (shown, _) => shown,
        }
    }

    /// The card's memory in GB: what the name says, or else the least that the model has.
    pub fn memory_gb(&self) -> Option<u32> {
        self.stated_gb.or(self.model.filter(|_| !self.slice).map(|model| model.2[0]))
    }

    pub fn maker(&self) -> Option<&'static str> {
        self.model.map(|model| model.1)
    }

    pub fn is_slice(&self) -> bool {
        self.slice
    }

    /// How well this GPU serves a request for `wanted`: lower is closer, `None` is not at all.
    pub fn distance(&self, wanted: &Self) -> Option<u8> {
        if self.words == wanted.words {
            return Some(0);
        }
        let agree = |a: Option<u32>, b: Option<u32>| a.zip(b).is_none_or(|(a, b)| a == b);
        let fits = match (self.model, wanted.model) {
            _ if self.slice != wanted.slice => false,
            (Some(have), Some(want)) if !self.slice => {
                have == want
                    && wanted.stated_gb.is_none_or(|gb| self.may_have(gb))
                    && agree(self.board(), wanted.board())
            }
            (None, Some(_)) | (Some(_), None) if !self.slice => false,
            _ => {
                let mut have = self.words.iter();
                !wanted.words.is_empty() && wanted.words.iter().all(|w| have.any(|h| h == w))
            }
        };
        fits.then(|| if self.shown() == wanted.shown() { 1 } else { 2 })
    }

    fn may_have(&self, gb: u32) -> bool {
        self.stated_gb
            .map_or(self.model.is_some_and(|model| model.2.contains(&gb)), |own| own == gb)
    }

    /// 0 for a PCIe card and 1 for an SXM board, where the name tells.
    fn board(&self) -> Option<u32> {
        self.words.iter().find_map(|word| match word.as_str() {
            "pcie" | "nvl" => Some(0),
            word => (word.starts_with("sxm") || word == "hbm3").then_some(1),
        })
    }
}

/// The `3g` of `3g.40gb`.
fn is_profile(word: &str) -> bool {
    matches!(word.as_bytes(), [b'1'..=b'7', b'g'])
}

/// The model whose spelling covers the most of consecutive words, so that `rtx_6000_ada` is not
/// an RTX6000, and `gh200` never an H200.
fn find_model(words: &[String]) -> Option<&'static Model> {
    let runs = (1..=3).flat_map(|length| words.windows(length).map(<[String]>::concat));
    let named = |run: &str| {
        let spelled = |model: &&Model| model.0.replace('-', "").eq_ignore_ascii_case(run);
        MODELS.iter().find(|model| spelled(model) || model.3.contains(&run))
    };
    runs.filter_map(|run| Some((run.len(), named(&run)?))).max_by_key(|(n, _)| *n).map(|(_, m)| m)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shown_names_can_be_asked_for() {
        for (raw, shown) in [
            ("h100", "H100"),
            ("nvidia_h100_80gb_hbm3", "H100-80GB"),
            ("nvidia_gh200_480gb", "GH200"),
            ("nvidia_gb200", "GB200"),
            ("NVlink_A100_40GB", "A100"),
            ("a100_80g", "A100-80GB"),
            ("tesla_v100-sxm3-32gb", "V100-32GB"),
            ("rtxa5000", "A5000"),
            ("nvidia_rtx_6000_ada", "RTX6000-Ada"),
            ("nvidia_geforce_rtx_2080_ti", "RTX2080Ti"),
            ("3090", "RTX3090"),
            ("amd_mi300x", "MI300X"),
            ("tesla", "TESLA"),
            ("ampere", "AMPERE"),
            ("1g.10gb", "1G.10GB"),
            ("nvidia_a100_1g.5gb", "A100-1G.5GB"),
            ("a100.20gb", "A100-20GB"),
        ] {
            assert_eq!(GpuName::new(raw).shown(), shown);
            assert!(GpuName::new(raw).distance(&GpuName::new(shown)).is_some(), "{raw}");
        }
    }

    #[test]
    fn requests_match_by_model_and_known_memory() {
        let matches = |wanted, raw| GpuName::new(raw).distance(&GpuName::new(wanted)).is_some();
        for wanted in ["H100", "h100", "H100-SXM", "H100_NVLINK_80GB", "H100-80GB"] {
            assert!(
                matches(wanted, "h100") && matches(wanted, "nvidia_h100_80gb_hbm3"),
                "{wanted}"
            );
        }
        assert!(matches("A100-80GB", "a100") && matches("A100", "A100_80GB"));
        assert!(matches("3g.40gb", "nvidia_h100_80gb_hbm3_3g.40gb"));
        assert!(matches("RTXPRO-6000-BLACKWELL-SERVER-EDITION", "rtx_pro_6000"));
        for (wanted, raw) in [
            ("A100-80GB", "nvidia_a100-sxm4-40gb"),
            ("H100-SXM", "nvidia_h100_pcie"),
            ("H100-80GB", "nvidia_h100_nvl"),
            ("H200", "gh200"),
            ("B200", "nvidia_gb200"),
            ("L4", "l40"),
            ("L40", "l40s"),
            ("A100", "nvidia_a100_1g.5gb"),
            ("A100", "a100.20gb"),
            ("H100-80GB", "nvidia_h100_80gb_hbm3_1g.10gb"),
            ("1g.10gb", "2g.20gb"),
            ("A100-1g.10gb", "a100"),
            ("A100", "a100l"),
        ] {
            assert!(!matches(wanted, raw), "{wanted} must not land on {raw}");
        }
    }
}
