//! The script's steps, and the events that Dynamo's publisher would make of them.

use dynamo_kv_router::protocols::{
    ExternalSequenceBlockHash, KvCacheEvent, KvCacheEventData, KvCacheRemoveData, KvCacheStoreData,
    KvCacheStoredBlockData, LocalBlockHash, RouterEvent,
};

/// The publisher merges removals until it has this many. It never splits a store.
const MERGED_BLOCKS: usize = 128;

/// The answer of a step that has only events.
pub const NO_QUERY: u64 = u64::MAX;

pub struct Step {
    worker: u64,
    pub answer: u64,
    parent: u64,
    pub prompt: &'static [u64],
    removed: &'static [u64],
    stored: &'static [u64],
}

pub fn read(path: &str) -> std::io::Result<&'static [Step]> {
    let bytes = std::fs::read(path)?;
    let (words, _) = bytes.as_chunks();
    let mut rest: &[u64] = Vec::from_iter(words.iter().map(|&w| u64::from_ne_bytes(w))).leak();
    let mut steps = Vec::new();
    while let Some((&[worker, answer, parent, p, r, s], body)) = rest.split_first_chunk() {
        rest = body;
        let [prompt, removed, stored] = [p, r, s].map(|n| {
            rest.split_off(..n as usize)
                .expect("the script is cut short")
        });
        steps.push(Step {
            worker,
            answer,
            parent,
            prompt,
            removed,
            stored,
        });
    }
    Ok(steps.leak())
}

impl Step {
    pub fn events(&self) -> impl Iterator<Item = RouterEvent> {
        let removals = self.removed.chunks(MERGED_BLOCKS).map(|blocks| {
            KvCacheEventData::Removed(KvCacheRemoveData {
                block_hashes: blocks
                    .iter()
                    .copied()
                    .map(ExternalSequenceBlockHash)
                    .collect(),
            })
        });
        removals.chain(self.store()).map(|data| {
            let event = KvCacheEvent {
                event_id: 0,
                dp_rank: 0,
                data,
            };
            RouterEvent::new(self.worker, event)
        })
    }

    fn store(&self) -> Option<KvCacheEventData> {
        if self.stored.is_empty() {
            return None;
        }
        let held = self.prompt.len() - self.stored.len();
        let blocks = std::iter::zip(self.stored, &self.prompt[held..]).map(|(&name, &contents)| {
            KvCacheStoredBlockData {
                block_hash: ExternalSequenceBlockHash(name),
                tokens_hash: LocalBlockHash(contents),
                mm_extra_info: None,
            }
        });
        Some(KvCacheEventData::Stored(KvCacheStoreData {
            parent_hash: (held > 0).then_some(ExternalSequenceBlockHash(self.parent)),
            start_position: None,
            blocks: blocks.collect(),
        }))
    }
}
