//! The [`Safeguards`] in a directory, which the caller's engine must have open.

use bucketry_core::Result;
use bucketry_engine::Safeguards;

use super::Options;
use super::disk::Dir;
use super::frame::Format;

const NAME: &str = "safeguards";
const FORMAT: Format = Format { magic: b"BKTRYSFG", version: 1 };

pub async fn load(options: &Options) -> Result<Option<Safeguards>> {
    let dir = Dir::locked_elsewhere(options);
    options.disk.run(move || FORMAT.load(&dir, NAME)).await
}

pub async fn store(options: &Options, safeguards: Safeguards) -> Result<()> {
    let dir = Dir::locked_elsewhere(options);
    options.disk.run(move || FORMAT.save(&dir, NAME, &safeguards)).await
}
