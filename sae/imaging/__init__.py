"""Operations on decoded images: resizing, padding detection and near-duplicate detection."""
