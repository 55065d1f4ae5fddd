//! Shares a sweep's jobs among sites. No I/O.

use crate::model::plan::Room;

/// How many of `total` each site gets. Free places are filled first, best site first; the rest go
/// by size. A job that is alone waits at the best site.
pub fn share(total: u32, rooms: &[Room]) -> Vec<u32> {
    let mut shares = vec![0; rooms.len()];
    for _ in 0..total {
        let free = (0..rooms.len()).find(|index| shares[*index] < rooms[*index].free);
        let load = |index: &usize| {
            (u64::from(shares[*index] + 1 - rooms[*index].free) << 20)
                / u64::from(rooms[*index].total.max(1))
        };
        let open = if total == 1 { rooms.len().min(1) } else { rooms.len() };
        let Some(index) = free.or_else(|| (0..open).min_by_key(load)) else { break };
        shares[index] += 1;
    }
    shares
}

/// Like `share`, but a site with no place at all gets nothing.
pub fn share_among(total: u32, rooms: &[Room]) -> Vec<u32> {
    let open = Vec::from_iter(rooms.iter().copied().filter(|room| room.total > 0));
    let mut shares = share(total, &open).into_iter();
    rooms.iter().map(|room| if room.total > 0 { shares.next().unwrap_or(0) } else { 0 }).collect()
}

/// Each site's jobs, and its part of the limit on how many run at once.
pub fn spread(jobs: u32, at_once: Option<u32>, rooms: &[Room]) -> Vec<(u32, Option<u32>)> {
    let Some(limit) = at_once.filter(|limit| *limit < jobs) else {
        return share(jobs, rooms).into_iter().map(|count| (count, None)).collect();
    };
    let limits = share(limit, rooms);
    let used: Vec<usize> = (0..rooms.len()).filter(|index| limits[*index] > 0).collect();
    let lanes: Vec<_> =
        used.iter().map(|index| Room { free: limits[*index], total: limits[*index] }).collect();
    // A site with no share needs a limit too, for jobs that move there.
    let mut all = vec![(0, Some(limit)); rooms.len()];
    used.iter()
        .zip(share(jobs, &lanes))
        .for_each(|(index, count)| all[*index] = (count, Some(limits[*index])));
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_places_come_first_and_then_size() {
        let rooms = [Room { free: 2, total: 16 }, Room { free: 8, total: 8 }];
        assert_eq!(spread(1, None, &rooms), [(1, None), (0, None)]);
        assert_eq!(spread(10, None, &rooms), [(2, None), (8, None)]);
        assert_eq!(spread(40, None, &rooms), [(22, None), (18, None)]);
        assert_eq!(spread(40, Some(2), &rooms), [(40, Some(2)), (0, Some(2))]);
        assert_eq!(spread(40, Some(8), &rooms), [(10, Some(2)), (30, Some(6))]);
        let full = [Room { free: 0, total: 2 }, Room { free: 0, total: 8 }];
        assert_eq!(spread(1, None, &full), [(1, None), (0, None)]);
    }
}
