//! The [`Safeguards`] in a directory, which the caller's engine must have open.

use bucketry_core::Result;
use bucketry_engine::Safeguards;
use bucketry_files::FileFormat;

use crate::files::Dir;
use crate::options::Options;

const NAME: &str = "safeguards";
const FORMAT: FileFormat = FileFormat { magic: b"BKTRYSFG", version: 1 };

pub async fn load(options: &Options) -> Result<Option<Safeguards>> {
    let dir = Dir::locked_elsewhere(options.dir.clone(), options.disk.clone());
    options.disk.run(move || dir.load(&FORMAT, NAME)).await
}

pub async fn store(options: &Options, safeguards: Safeguards) -> Result<()> {
    let dir = Dir::locked_elsewhere(options.dir.clone(), options.disk.clone());
    options.disk.run(move || dir.save(&FORMAT, NAME, &safeguards)).await
}
