//! A node's generic resources: `gpu:h100:8(S:0-1),shard:640`.

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpus {
    /// The site's own spelling, which is what `--gres` must repeat.
    pub gres_type: Option<String>,
    pub total: u32,
    pub used: u32,
}

struct Item<'a> {
    name: &'a str,
    gres_type: Option<&'a str>,
    count: u32,
    /// What stands in the final parentheses.
    detail: &'a str,
}

/// The GPUs in a node's `Gres`, joined by type with its `GresUsed`.
pub fn gpus(gres: &str, used: &str) -> Vec<Gpus> {
    let mut found: Vec<Gpus> = Vec::new();
    for item in items(gres).filter(|item| item.name == "gpu" && item.count > 0) {
        match found.iter_mut().find(|gpus| gpus.gres_type.as_deref() == item.gres_type) {
            Some(same) => same.total = same.total.saturating_add(item.count),
            None => found.push(Gpus {
                gres_type: item.gres_type.map(String::from),
                total: item.count,
                used: 0,
            }),
        }
    }
    for item in items(used) {
        let mut busy = match item.name {
            "gpu" => item.count,
            "shard" | "mps" => shared_devices(&item),
            _ => continue,
        };
        // A count with no type is spread over the node's types, so that none looks freer than it is.
        for gpus in &mut found {
            if item.gres_type.is_none() || gpus.gres_type.as_deref() == item.gres_type {
                let taken = busy.min(gpus.total - gpus.used);
                gpus.used += taken;
                busy -= taken;
            }
        }
    }
    found
}

/// A device with any share in use cannot be had whole.
fn shared_devices(item: &Item<'_>) -> u32 {
    let per_device = item.detail.split(',').filter_map(|device| device.split_once('/'));
    let busy = per_device.filter(|(used, _)| used.parse::<u32>().is_ok_and(|n| n > 0)).count();
    (busy as u32).max(item.count.min(1))
}

fn items(text: &str) -> impl Iterator<Item = Item<'_>> {
    let mut depth = 0;
    let separator = move |c: char| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c == ',' && depth == 0
    };
    text.split(separator).filter_map(|entry| {
        let (head, detail) = match entry.trim().strip_suffix(')') {
            Some(open) => open.rsplit_once('(')?,
            None => (entry.trim(), ""),
        };
        let (names, count) = head.rsplit_once(':')?;
        let mut names = names.split(':');
        let name = names.next()?;
        let gres_type = names.find(|part| !matches!(*part, "(null)" | "no_consume"));
        Some(Item { name, gres_type, count: count.parse().ok()?, detail })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_shape_of_gres() {
        for (gres, used, expected) in [
            ("(null)", "gpu:0", ""),
            ("tmp:844G", "tmp:0", ""),
            ("gpu:8(S:0-3)", "gpu:(null):4(IDX:0-3)", "- 4/8"),
            ("gpu:a100:2(S:2,7)", "gpu:a100:1(IDX:1),tpu:0", "a100 1/2"),
            ("gpu:3090:4", "gpu:3090:3(IDX:0-1,3)", "3090 3/4"),
            ("gpu:A30:4(S:0-1),gpumem:no_consume:24G", "", "A30 0/4"),
            ("vis:no_consume:1,gpu:a40:8,gpfs:ess:no_consume:1", "gpfs:ess:0,gpu:a40:2", "a40 2/8"),
            ("gpu:ampere:6,gpu:1g.10gb:28", "gpu:1g.10gb:5(IDX:6-10)", "ampere 0/6, 1g.10gb 5/28"),
            ("gpu:h100:4(S:0),gpu:h100:4(S:1)", "gpu:h100:5", "h100 5/8"),
            ("gpu:h100:1,shard:h10", "gpu:h100:0(IDX:N/A),shard:0", "h100 0/1"),
            ("gpu:l4:3,shard:l4:24", "gpu:l4:0(IDX:N/A),shard:l4:9(8/8,1/8,0/8)", "l4 2/3"),
            ("gpu:2(S:0-1),mps:1K(S:0-1)", "gpu:0,mps:50", "- 1/2"),
            ("gpu:t4:1,gpu:v100:3", "gpu:2", "t4 1/1, v100 1/3"),
        ] {
            let show =
                |g: Gpus| format!("{} {}/{}", g.gres_type.unwrap_or("-".into()), g.used, g.total);
            assert_eq!(
                crate::base::text::list(gpus(gres, used).into_iter().map(show)),
                expected,
                "{gres}"
            );
        }
    }
}
